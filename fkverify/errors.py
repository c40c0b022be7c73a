"""The errors that fkverify raises on purpose."""


class CannotVerify(Exception):
    """Nothing can be said about the kernel: bad usage, an unreadable file, a missing tool. Exit code 2."""


class EmulationUnsupported(CannotVerify):
    """The kernel, or this release of Triton, needs something that emulation cannot do faithfully."""


class OutOfBounds(Exception):
    """An emulated kernel loaded or stored outside the tensors of its launch."""


class DeviceAssertion(RuntimeError):
    """A `tl.device_assert` failed in an emulated kernel."""
