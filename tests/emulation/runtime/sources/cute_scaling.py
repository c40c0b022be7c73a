import cuda.bindings.driver as cuda
import cutlass
from cutlass import cute


@cute.kernel
def double(x: cute.Tensor, y: cute.Tensor):
    at, _, _ = cute.arch.thread_idx()
    y[at] = x[at] * 2.0


@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor, threads: cutlass.Int32, stream: cuda.CUstream):
    double(x, y).launch(grid=(1, 1, 1), block=(threads, 1, 1), stream=stream)


def compiled_for_ffi():
    vector = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (cute.sym_int32(),))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(launch, vector, vector, 1, stream, options="--enable-tvm-ffi")


compiled_at_import = compiled_for_ffi()
