"""Finds attention in Dynamo's graph, however it is written, and sends it to a fused kernel."""
