"""Expressions: graphs of nodes, each of which computes any box of its values from boxes of its inputs."""
