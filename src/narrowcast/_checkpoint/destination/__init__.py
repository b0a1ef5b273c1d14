"""Putting the output in DST, so that it is never seen half written. `staging.Staging` is the way in."""
