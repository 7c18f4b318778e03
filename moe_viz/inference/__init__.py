"""Loading a model, tracing text and sampling from it."""
