"""Running a region on a mesh that may split its rows.

A loop over blocks of a split axis would make every device run every block. There are two cures.

- `runs` gives a loss the same block of each device's rows at once. It names no mesh axis, and suits
  any sharding.
- Attention skips blocks, and each device must skip its own. So `shares` gives each device some
  examples, heads or queries, and `spreading` runs the smaller plan from `local` in a `shard_map`.
"""
