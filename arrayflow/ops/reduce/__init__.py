"""The operation of `af.plan.reduce`, which keeps its partial results."""
