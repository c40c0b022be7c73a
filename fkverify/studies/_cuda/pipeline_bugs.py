"""Bugs to plant in pipelines of Hopper's and Blackwell's asynchronous units.

A statement that is left out has no line. So each bug names what a finding must point at: an access that has lost its
order, or a wait that cannot end. CuTe DSL gives no call stacks, so an access in a helper is named there.
"""

from __future__ import annotations

from fkverify.studies._cuda.entry import SourceEdit

HOPPER_GEMM, BLACKWELL_GEMM = (
    f"cutlass-examples/cute/{gpu}/kernel/dense_gemm/dense_gemm.py" for gpu in ("hopper", "blackwell")
)
_QUACK, _QUACK_SM90, _QUACK_SM100 = (f"quack/gemm_{part}.py" for part in ("base", "sm90", "sm100"))
_FORWARD, _BACKWARD, _FORWARD_SM100 = (
    f"flash_attn/cute/flash_{part}.py" for part in ("fwd_sm90", "bwd_sm90", "fwd_sm100")
)
_FENCE, _WAIT_FOR_ALL = "cute.arch.fence_view_async_shared()", "warpgroup.wait_group(0)"
_BARRIER, _WAIT_FOR_SUMS = "pipeline.sync(barrier_id=1)", "acc_pipeline.consumer_wait(acc_consumer_state)"


def _bug(what: str, file: str, old: str, new: str, occurrence: int | None, *blames: str) -> SourceEdit:
    return SourceEdit(what, file, old, new, occurrence, is_a_race=True, blames=blames)


def _in_mbarrier(what: str, file: str, old: str, new: str, occurrence: int | None, *blames: str) -> SourceEdit:
    """Any change to an mbarrier's waits, counts or phases may hang a GPU."""
    return SourceEdit(what, file, old, new, occurrence, is_a_race=True, may_hang=True, blames=blames)


# fmt: off
IN_HOPPER_GEMM = (
    _bug("a stage is released while wgmma reads it", HOPPER_GEMM,
         "wait_group(k_pipe_mmas)", "wait_group(k_pipe_mmas + 1)", None, "cute.gemm("),
    _bug("no wait for the last wgmma", HOPPER_GEMM,
         "cute.nvgpu." + _WAIT_FOR_ALL, "pass", None, "cute.gemm("),
    _bug("no proxy fence before the TMA store", HOPPER_GEMM,
         "cute.arch.fence_proxy(", "(lambda *_, space: None)(", None, "tma_atom_c"),
    _bug("no barrier before the TMA store", HOPPER_GEMM,
         _BARRIER, "pass", 0, "tma_atom_c"),
    _bug("no wait for the TMA store before its buffer is refilled", HOPPER_GEMM,
         "c_pipeline.producer_acquire()", "pass", None, "tma_atom_c"),
    _in_mbarrier("a full stage is tested for once, and not waited for", HOPPER_GEMM,
                 "mainloop_pipeline.consumer_wait(", "(", 1, "cute.gemm(", "consumer_try_wait("),
    _in_mbarrier("half of the consumers are counted", HOPPER_GEMM,
                 "mcast_size * num_warps", "mcast_size * num_warps // 2", None, "tma_atom_a", "producer_acquire("),
    _in_mbarrier("the bytes of A alone are expected", HOPPER_GEMM,
                 "tx_count=tma_copy_bytes", "tx_count=tma_copy_bytes // 2", None, "tma_atom_b", "consumer_wait("),
    _in_mbarrier("the producer starts in the consumer's phase", HOPPER_GEMM,
                 "PipelineUserType.Producer", "PipelineUserType.Consumer", None, "producer_acquire("),
)
IN_BLACKWELL_GEMM = (
    _bug("no proxy fence before the TMA store", BLACKWELL_GEMM,
         "cute.arch.fence_proxy(", "(lambda *_, space: None)(", None, "tma_atom_c"),
    _bug("no barrier after the wait for the TMA store", BLACKWELL_GEMM,
         _BARRIER, "pass", 2, "tma_atom_c"),
    _in_mbarrier("no wait for the accumulator", BLACKWELL_GEMM,
                 _WAIT_FOR_SUMS, "pass", None, "tiled_copy_t2r"),
    _in_mbarrier("the accumulator is waited for in the wrong phase", BLACKWELL_GEMM,
                 "PipelineUserType.Consumer", "PipelineUserType.Producer", None, "tiled_copy_t2r", _WAIT_FOR_SUMS),
    _in_mbarrier("too many bytes are expected", BLACKWELL_GEMM,
                 "tx_count=self.num_tma_load_bytes", "tx_count=self.num_tma_load_bytes * 2", None, "wait_and_advance("),
    _in_mbarrier("a stage is never released", BLACKWELL_GEMM,
                 "consumer_handle.release()", "pass", None, "acquire_and_advance("),
)
IN_CLUSTER_SOFTMAX = (
    _in_mbarrier("no wait for the cluster's sums", "quack/reduce.py",
                 "cute.arch.mbarrier_wait(mbar_ptr, phase=phase if phase is not None else 0)", "pass", None,
                 "store_shared_remote(", "reduction_buffer["),
    _in_mbarrier("the cluster's sums are waited for in the wrong phase", "quack/reduce.py",
                 "is not None else 0)", "is not None else 1)", None,
                 "store_shared_remote(", "reduction_buffer[", "mbarrier_wait("),
    _in_mbarrier("no wait for the other blocks to make their mbarriers", "quack/softmax.py",
                 "hook_fn=cute.arch.cluster_wait", "hook_fn=None", None, "store_shared_remote(", "mbarrier_init("),
)
IN_QUACKS_GEMM = {
    "sm_90": (
        _bug("a stage is released while wgmma reads it", _QUACK_SM90,
             "wait_group(k_pipe_mmas)", "wait_group(k_pipe_mmas + 1)", None, "cute.gemm("),
        _bug("no proxy fence before the TMA store", _QUACK,
             _FENCE, "pass", 1, "copy_out("),
        _in_mbarrier("the consumer starts in the producer's phase", _QUACK_SM90,
                     "Consumer, self.ab_stage", "Producer, self.ab_stage", None, "cute.gemm(", "consumer_wait("),
    ),
    "sm_100": (
        _bug("no barrier before the TMA store", _QUACK,
             "epilogue_barrier.arrive_and_wait()", "pass", 5, "copy_out("),
        _in_mbarrier("no wait for the accumulator", _QUACK_SM100,
                     _WAIT_FOR_SUMS, "pass", None, "tiled_copy_t2r"),
        _in_mbarrier("the accumulator is never committed", _QUACK_SM100,
                     "acc_pipeline.producer_commit(acc_producer_state)", "pass", None, _WAIT_FOR_SUMS),
    ),
}
IN_ATTENTION = {
    "sm_90": (
        _bug("the scores are read before their wgmma is waited for", _FORWARD,
             "warpgroup.wait_group(1)", "warpgroup.wait_group(2)", None, "cute.gemm("),
        _bug("no proxy fence before dS is multiplied", _BACKWARD,
             _FENCE, "pass", 1, "cvt_copy("),
        _bug("no barrier before dS is multiplied", _BACKWARD,
             "PdS_barrier.arrive_and_wait()", "pass", 2, "cvt_copy("),
        _bug("no wait for the launch that makes the statistics", _BACKWARD,
             "cute.arch.griddepcontrol_wait()", "pass", None, "cute.copy("),
        _in_mbarrier("Q is waited for in the wrong phase", _FORWARD,
                     "q_consumer_phase = Int32(0)", "q_consumer_phase = Int32(1)", None,
                     "cute.gemm(", "q_consumer_phase"),
        _in_mbarrier("no wait for the last V", _FORWARD,
                     "pipeline_v.consumer_wait(kv_consumer_state, pipeline_v.consumer_try_wait(kv_consumer_state))",
                     "pass", None, "cute.gemm("),
    ),
    "sm_100": (
        _bug("no wait for P's store to tensor memory", _FORWARD_SM100,
             "cute.arch.fence_view_async_tmem_store()", "pass", 2, "thr_tmem_store"),
        _bug("no proxy fence before the TMA store", _FORWARD_SM100,
             _FENCE, "pass", None, "store_O("),
        _in_mbarrier("no wait for the scores", _FORWARD_SM100,
                     "pipeline_s_p_o.consumer_wait_w_index_phase(stage, s_p_o_consumer_count)", "pass", None,
                     "thr_tmem_load", "thr_tmem_store"),
        _in_mbarrier("O is waited for in the wrong phase", _FORWARD_SM100,
                     "o_corr_consumer_phase = Int32(0)", "o_corr_consumer_phase = Int32(1)", None,
                     "tiled_tmem_load", "o_corr_consumer_phase"),
    ),
}
# fmt: on
