from jaxhp.tools.plan.hlo import Module

TEXT = """HloModule step, is_scheduled=true

%one_row (table: f32[100,8], row: s32[]) -> f32[1,8] {
  %table = f32[100,8]{1,0} parameter(0)
  %row = s32[] parameter(1)
  ROOT %slice = f32[1,8]{1,0} dynamic-slice(%table, %row, %row), dynamic_slice_sizes={1,8}
}

%turn (x: bf16[4,8]) -> bf16[4,8] {
  %x = bf16[4,8]{1,0} parameter(0)
  %early = (bf16[4,8]{1,0}, bf16[8,8]{1,0}) all-gather-start(%x), dimensions={0}
  %product = (bf16[4,4]{1,0}, s8[4096]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"
  %gathered = bf16[8,8]{1,0} all-gather-done(%early)
  %late = bf16[4,8]{1,0} all-reduce-start(%x)
  %scalar = s32[] constant(0)
  %copied = s32[] copy(%scalar)
  ROOT %summed = bf16[4,8]{1,0} all-reduce-done(%late)
}

ENTRY %step (table: f32[100,8], row: s32[], x: bf16[4,8]) -> bf16[4,8] {
  %table = f32[100,8]{1,0} parameter(0)
  %row = s32[] parameter(1)
  %x = bf16[4,8]{1,0} parameter(2)
  %found = f32[1,8]{1,0} fusion(%table, %row), kind=kLoop, calls=%one_row
  ROOT %loop = bf16[4,8]{1,0} while(%x), body=%turn, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_bytes_count_each_turn_of_a_loop_but_no_workspace_and_only_what_is_sliced():
    module = Module(TEXT)
    assert module.bytes_moved() == {"products": 3 * (64 + 64 + 32), "attention": 0, "other": 3 * 8 + (32 + 4 + 32)}
    assert sum(kernel.launches for kernel in module.kernels()) == 7


def test_a_collective_overlaps_only_the_kernels_between_its_start_and_its_end():
    found = [(c.kind, c.bytes, c.calls, len(c.beside), c.overlapped) for c in Module(TEXT).collectives()]
    assert found == [("all-gather", 128, 3, 1, True), ("all-reduce", 64, 3, 1, False)]
