"""Why sampled answers were left out, in words."""

from __future__ import annotations

REASONS = {
    "filtered": "stopped by the server's content filter",
    "duplicate": "duplicates",
    "unreadable": "with no readable verdict",
    "tied": "with no better or worse answer beside them",
}


def counts_line(counts: dict[str, int]) -> str:
    """Format how many answers were kept, and why the others were dropped."""
    dropped = ", ".join(f"{counts[reason]:,} {said}" for reason, said in REASONS.items() if counts.get(reason))
    return f"Kept {counts['kept']:,} of {counts['sampled']:,} answers" + (f"; dropped {dropped}." if dropped else ".")


def nothing_left(counts: dict[str, int]) -> str:
    """Return a message that says why no row is left to train on, and what to change."""
    fixes = {
        "unfinished": "Raise sample.max_tokens.",
        "filtered": "Use another server, or other prompts.",
        "duplicate": "Raise sample.temperature.",
        "unreadable": "Check the judge.",
        "tied": "Raise sample.count, or use a judge that gives partial credit.",
    }
    commonest = max(fixes, key=counts.__getitem__)
    return f"No prompt has answers that differ in reward. {counts_line(counts)} {fixes[commonest]}"
