"""The two ways in which a run ends because of other ranks."""

SEE_DOCS = "See docs/troubleshooting.md."


class RanksDisagreeError(RuntimeError):
    """Ranks are at points that cannot both be served."""

    def __init__(self, *sides: str) -> None:
        super().__init__(*sides)

    def __str__(self) -> str:
        return (
            f"The ranks disagree: {', while '.join(self.args)}. Each of these needs all ranks, so every rank must "
            f"call it, in the same order: take it out of any `if rank == 0`. {SEE_DOCS}"
        )


class RankLostError(RuntimeError):
    """Another rank raised, died, froze or never came."""
