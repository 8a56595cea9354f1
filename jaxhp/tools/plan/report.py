"""The report that `plan` prints. A figure that is None is left out."""

from jaxhp.base.terminal import answer, byte_size, counted, duration, print_table
from jaxhp.tools.plan.figures import Figures


def print_plan(found: Figures) -> None:
    if "ranked" in found:
        _print_search(found)
    _print_estimates(found)
    _print_speed(found)
    if "compiler_error" in found:
        answer(f"\nThe compiler says: {found['compiler_error']}")
    if "compiled_peak_bytes" in found:
        answer(f"\nThe compiler's peak memory: {byte_size(found['compiled_peak_bytes'])}")
    if "moved_bytes" in found:
        _print_kernels(found)
    if "hlo" in found:
        answer(f"The program is in {found['hlo']}.")
    needed = found.get("compiled_peak_bytes", found["peak_bytes"])
    verdict = "It fits" if found["fits"] else "It does NOT fit"
    answer(
        f"{verdict}: about {byte_size(needed)} of {byte_size(found['capacity_bytes'])}, of which a tenth is kept free."
    )
    if not found["fits"]:
        answer(_advice(found))
    if "command" in found:
        answer(f"\n{found['command']}")


def _advice(found: Figures) -> str:
    can_lower = found["batch"]["micro"] > 1
    if found["model_flops"] is None:  # the command cannot search for its layouts
        return f"{'Lower batch.micro, or split' if can_lower else 'Split'} the model over more devices."
    return f"{'Lower --batch.micro, or search' if can_lower else 'Search'} for a layout with --devices N."


def _print_search(found: Figures) -> None:
    rows = [
        [
            row["mesh"],
            str(row["micro"]),
            str(row["zero"] or "-"),
            row["recompute"],
            str(row["interleave"]),
            byte_size(row["memory_bytes"]),
            f"{row['estimated_step_seconds']:.3g}",
        ]
        for row in found["ranked"]
    ]
    print_table(["mesh", "micro", "zero", "recompute", "interleave", "memory", "seconds (estimate)"], rows)
    if fewer := found["on_fewer_devices"]:
        devices, seconds = fewer["devices"], fewer["estimated_step_seconds"]
        answer(
            f"{devices} x {found['target']} would be about as fast, at {seconds:.3g} s a step. "
            f"Use --devices {devices}, or a larger --batch.size.\n"
        )


def _print_estimates(found: Figures) -> None:
    batch = found["batch"]
    microbatches = counted(batch["accumulation"], "microbatch", "microbatches")
    answer(
        f"{found['parameters']:,} parameters in {found['compute']} on {found['devices']} x {found['target']}, mesh "
        f"{found['mesh']}, {microbatches} of {batch['micro']}. For each device and step:\n"
    )
    print_table(["memory (estimate)", ""], [[kind, byte_size(size)] for kind, size in found["memory_bytes"].items()])
    traffic = [
        [axis, kind, byte_size(size)]
        for axis, kinds in found["collective_bytes"].items()
        for kind, size in kinds.items()
    ]
    if traffic:
        print_table(["axis", "collective", "bytes"], traffic)
    if found["trained_parameters"] < found["parameters"]:
        answer(
            f"{found['trained_parameters']:,} parameters train. The others are saved once, apart from the checkpoints."
        )
    answer(f"A checkpoint: {byte_size(found['checkpoint_bytes'])}")
    if generation := found["generation"]:
        answer(
            f"Generation: {byte_size(generation['weight_bytes'])} of weights, and a cache of "
            f"{byte_size(generation['cache_bytes'])} for each prompt of {counted(generation['context'], 'token')}. "
            f"The mesh takes {generation['prompts']:,} at a time."
            + (
                f" With the run's state that is {byte_size(generation['peak_bytes'])}."
                if "peak_bytes" in generation
                else ""
            )
        )
    if found["attention"]:
        why = f" ({found['why_not_fused']})" if found["why_not_fused"] else ""
        answer(f"Attention: {found['attention']}{why}")
    for_model = f"{found['model_flops']:.3g} for the model, " if found["model_flops"] else ""
    answer(f"FLOPs: {for_model}{found['executed_flops']:.3g} executed")
    answer(f"Pipeline idle: {found['idle_share']:.1%}")
    if padding := found["padding_blocks"]:
        answer(f"The figures include {counted(padding, 'block')} of zeros, which make all stages' programs alike.")


def _print_speed(found: Figures) -> None:
    step_seconds, run_seconds = found["estimated_step_seconds"], found["estimated_run_seconds"]
    if step_seconds is None:
        return
    speed = f"{step_seconds:.3g} s a step, {found['estimated_tokens_per_second']:,.0f} tokens/s"
    if found["estimated_utilisation"]:
        speed += f", {found['estimated_utilisation']:.0%} utilisation (MFU)"
    answer(f"Speed of the whole run (estimate): {speed}")
    if run_seconds is None or found["steps"] is None:
        return
    days = run_seconds / 86400
    length = f"{days:,.1f} days" if days >= 2 else duration(run_seconds)
    answer(f"Duration (estimate): {length} for {counted(found['steps'], 'step')}")


def _print_kernels(found: Figures) -> None:
    moved, tokens = found["moved_bytes"], found["step_tokens"]
    item, count = ("a token", tokens) if tokens else ("an example", found["batch"]["size"])
    on_device = count / found["devices"]
    rows = [
        [kind, byte_size(size), f"{size / on_device / 1e6:.2f}"]
        for kind, size in [*moved.items(), ("total", sum(moved.values()))]
        if size  # blockwise attention has no kernel of its own
    ]
    answer(f"{found['launches']:,} kernel launches. The bytes that they read and write, which are not a timing:\n")
    print_table(["kernels", "bytes", f"MB {item}"], rows)
    if workspace := found["workspace_moved_bytes"]:
        answer(f"cuDNN's workspace, which is estimated, adds {byte_size(workspace)} to those.\n")
    if shares := found["overlapped_share"]:
        print_table(["collective", "beside compute"], [[kind, f"{share:.0%}"] for kind, share in shares.items()])
