"""What `jaxhp plan` prints, from the figures that `--json` gives."""

from typing import Any

from jaxhp.cli.output import print_table
from jaxhp.terminal import duration, say

Figures = dict[str, Any]


def print_plan(found: Figures) -> None:
    if "ranked" in found:
        _print_search(found)
    _print_estimates(found)
    if "compiler_error" in found:
        say(f"\nThe compiler says: {found['compiler_error']}")
    if "compiled_peak_bytes" in found:
        say(f"\nThe compiler's peak memory: {_size(found['compiled_peak_bytes'])}")
    if "moved_bytes" in found:
        _print_kernels(found)
    if "hlo" in found:
        say(f"The program is in {found['hlo']}.")
    needed = found.get("compiled_peak_bytes", found["memory_bytes"]["total"])
    verdict = "It fits" if found["fits"] else "It does NOT fit"
    say(f"{verdict}: about {_size(needed)} of {_size(found['capacity_bytes'])}, of which a tenth is kept free.")
    if not found["fits"]:
        say("Lower --batch.micro, or search for a layout with --devices N.")
    if "command" in found:
        say(f"\n{found['command']}")


def _print_search(found: Figures) -> None:
    names = ["mesh", "micro", "zero", "recompute", "interleave"]
    rows = [
        [*(str(row[name] or "-") for name in names), _size(row["memory_bytes"]), f"{row['estimated_step_seconds']:.3g}"]
        for row in found["ranked"]
    ]
    print_table([*names, "memory", "seconds (estimate)"], rows)
    if fewer := found["on_fewer_devices"]:
        devices, seconds = fewer["devices"], fewer["estimated_step_seconds"]
        say(
            f"{devices} x {found['target']} would be about as fast, at {seconds:.3g} s a step. "
            f"Use --devices {devices}, or a larger --batch.size.\n"
        )


def _print_estimates(found: Figures) -> None:
    batch = found["batch"]
    say(
        f"{found['parameters']:,} parameters in {found['compute']} on {found['devices']} x {found['target']}, mesh "
        f"{found['mesh']}, {batch['accumulation']} microbatches of {batch['micro']}. For each device and step:\n"
    )
    print_table(["memory (estimate)", ""], [[kind, _size(size)] for kind, size in found["memory_bytes"].items()])
    traffic = [
        [axis, kind, _size(size)] for axis, kinds in found["collective_bytes"].items() for kind, size in kinds.items()
    ]
    if traffic:
        print_table(["axis", "collective", "bytes"], traffic)
    why = f" ({found['why_not_fused']})" if found["why_not_fused"] else ""
    say(f"Attention: {found['attention']}{why}")
    say(f"FLOPs: {found['model_flops']:.3g} for the model, {found['executed_flops']:.3g} executed")
    say(f"Pipeline idle: {found['idle_share']:.1%}")
    speed = f"{found['estimated_step_seconds']:.3g} s a step, {found['estimated_tokens_per_second']:,.0f} tokens/s"
    if found["estimated_utilisation"]:
        speed += f", {found['estimated_utilisation']:.0%} utilisation (MFU)"
    say(f"Speed of the whole run (estimate): {speed}")
    days = found["estimated_run_seconds"] / 86400
    length = f"{days:,.1f} days" if days >= 2 else duration(found["estimated_run_seconds"])
    say(f"Duration (estimate): {length} for {found['steps']:,} steps")


def _print_kernels(found: Figures) -> None:
    moved, tokens = found["moved_bytes"], found["step_tokens"] / found["devices"]
    rows = [
        [kind, _size(size), f"{size / tokens / 1e6:.2f}"]
        for kind, size in [*moved.items(), ("total", sum(moved.values()))]
        if size  # blockwise attention has no kernel of its own
    ]
    say(f"{found['launches']:,} kernel launches. The bytes that they read and write, which are not a timing:\n")
    print_table(["kernels", "bytes", "MB a token"], rows)
    if shares := found["overlapped_share"]:
        print_table(["collective", "beside compute"], [[kind, f"{share:.0%}"] for kind, share in shares.items()])


def _size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
