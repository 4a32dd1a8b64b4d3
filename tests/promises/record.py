"""Adds what has become public to surface.txt and run_ids.txt. A line that no longer holds stays, and fails its test."""

from tests.promises.surface import RUN_IDS, SURFACE, broken, read, run_ids, surface


def record(path, today):
    stored = read(path) if path.exists() else {}
    lines = today | {name: stored[name] for name in broken(stored, today)}
    path.write_text("".join(f"{name}: {details}".rstrip() + "\n" for name, details in lines.items()))


if __name__ == "__main__":
    record(SURFACE, surface())
    record(RUN_IDS, run_ids())
