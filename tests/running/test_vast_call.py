"""What a call at a vast size is set beside."""

from fkverify.emulation.core.sites import SourceLine
from fkverify.emulation.core.wraps import Wrap
from fkverify.running.vast_call import VastCall


def test_a_wrap_that_a_smaller_call_has_in_a_copy_of_the_file_is_no_matter_of_size():
    def wrap(folder, line):
        return Wrap("kernel", (SourceLine(f"/{folder}/main.py", line),), 2**31)

    vast = VastCall(wraps=[wrap("own", 3), wrap("own", 7), wrap("own", 7)])
    assert vast.wraps_beside(VastCall(wraps=[wrap("copy", 3)])) == [wrap("own", 7)]
