"""`uv run python -m scripts.reference` writes the generated pages again."""

from scripts.reference import DOCS, PAGES, fresh

for page in PAGES:
    (DOCS / page).write_text(fresh(page), encoding="utf-8", newline="\n")
    print(DOCS / page)
