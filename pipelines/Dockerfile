# An image for Dataflow's workers. From the top of the checkout:
#
#     make wheel
#     docker build --file pipelines/Dockerfile --tag "$IMAGE" .
#
# Python's and Beam's versions must be those of the machine that starts the job.
ARG PYTHON=3.11
ARG BEAM=2.78.0
FROM apache/beam_python${PYTHON}_sdk:${BEAM}
ARG BEAM

# By its file, since the name arrayflow on PyPI belongs to another project.
COPY dist/arrayflow-*.whl /tmp/wheel/
RUN pip install --no-cache-dir "apache-beam[gcp]==${BEAM}" "$(ls /tmp/wheel/*.whl)[beam,gcs,xarray,files]" \
    && rm -r /tmp/wheel

# The base image's entry point starts the worker, so it stays.
