"""A runner that does the work here, and answers as Dataflow's client does.

Its metrics go through Beam's own `DataflowMetrics`, which gives no string sets. It returns before the job has run,
and of a failure it keeps only the text.
"""

from types import SimpleNamespace

from apache_beam.runners.dataflow.dataflow_metrics import DataflowMetrics
from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineResult, PipelineRunner, PipelineState

FLAG = f"--runner={__name__}.Service"
jobs = []


class Service(PipelineRunner):
    def run_pipeline(self, pipeline, options):
        jobs.append(Job(lambda: FnApiRunner().run_pipeline(pipeline, options)))
        return jobs[-1]


class Job(PipelineResult):
    def __init__(self, work):
        super().__init__(PipelineState.RUNNING)
        self.work, self._found = work, {}

    def wait_until_finish(self, duration=None):
        try:
            self._found = self.work().metrics().query()
        except Exception as error:
            self._state = PipelineState.FAILED
            raise DataflowRuntimeException(f"Dataflow pipeline failed. State: FAILED, Error:\n{error}", self) from None
        self._state = PipelineState.DONE
        return self._state

    def cancel(self):
        self._state = PipelineState.CANCELLED

    def metrics(self):
        updates = [
            SimpleNamespace(
                name=SimpleNamespace(
                    name=each.key.metric.name,
                    origin="user",
                    context={"namespace": each.key.metric.namespace, "tentative": tentative},
                ),
                scalar=each.committed if kind == "counters" else None,
                distribution=None,
            )
            for kind in ("counters", "string_sets")
            for each in self._found.get(kind, ())
            for tentative in ("true", "false")
        ]
        client = SimpleNamespace(get_job_metrics=lambda _: SimpleNamespace(metrics=updates))
        return DataflowMetrics(client, SimpleNamespace(job_id=lambda: "job", is_in_terminal_state=lambda: False))
