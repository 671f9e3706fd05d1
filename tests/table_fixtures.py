import pyarrow as pa
import pytest

from dermray.datasets.cases import Tables, read_cases
from tests.joining import listing, values


@pytest.fixture
def join(tmp_path):
    """Reads cases from tables given as text, with ` / ` between rows."""

    def join(images="a.jpg b.jpg", *, columns=None, extra=(), **kinds):
        paths = {}
        for kind, texts in kinds.items():
            for n, text in enumerate([texts] if isinstance(texts, str) else texts):
                path = tmp_path / f"{kind}{n}.csv"
                path.write_text(text.replace(" / ", "\n"), "utf-8")
                paths.setdefault(kind, []).append(path)
        images = images if isinstance(images, pa.Table) else listing(images)
        cases = read_cases(images, Tables(**paths, columns=columns or {}), extra=extra)
        return {name: values(cases[name]) for name in cases}

    return join
