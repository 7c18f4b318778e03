"""Recording the routing of someone else's training loop."""

lazy from moe_viz.watching.callback import WatchCallback
lazy from moe_viz.watching.watcher import Watcher, watch

__all__ = ["WatchCallback", "Watcher", "watch"]
