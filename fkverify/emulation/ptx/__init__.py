"""The PTX machine: runs any NVIDIA kernel on a CPU, a warp at a time, and checks its memory and its threads.

`assembling` turns a kernel into steps, by the one `table` of instructions. A step is run in one of three places:

- `registers/` has the instructions that only compute. Each becomes a few vector instructions of the host.
- `engine/` is the compiled loop: control flow, memory, barriers, `mma`, and the check of races.
- `units/` has the rare and large ones in Python: mbarriers, TMA, `wgmma` and `tcgen05`.

`execution` runs one launch, and `launcher` is the way in. docs/ptx.md describes the design.
"""
