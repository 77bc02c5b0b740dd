# An image for Dataflow's workers. From the top of the checkout:
#
#     make wheel
#     docker build --file pipelines/Dockerfile --tag "$IMAGE" .
#
# The launcher sends pickles to the workers, so both need the same Python and the same packages. Both install theirs
# with constraints.txt, whose Beam must be the one named here.
ARG PYTHON=3.11
ARG BEAM=2.78.0
FROM apache/beam_python${PYTHON}_sdk:${BEAM}
ARG BEAM

# By its file, since the name arrayflow on PyPI belongs to another project.
COPY dist/arrayflow-*.whl constraints.txt /tmp/wheel/
RUN pip install --no-cache-dir --constraint /tmp/wheel/constraints.txt \
    "apache-beam[gcp]==${BEAM}" "$(ls /tmp/wheel/*.whl)[beam,gcs,xarray,files]" \
    && rm -r /tmp/wheel

# Otherwise each new worker compiles the kernels again. Numba keeps them for one kind of processor, so name a kind that
# all the workers are, and not the builder's own. For ARM workers, pass --build-arg CPU=generic.
ARG CPU=x86-64-v3
ENV NUMBA_CACHE_DIR=/opt/numba NUMBA_CPU_NAME=${CPU} NUMBA_CPU_FEATURES=""
RUN arrayflow warm

# The base image's entry point starts the worker, so it stays.
