"""Sample tables, and functions that write and read data files."""

import json

from pplmeter.core.protocols import PROTOCOLS
from pplmeter.data.documents import build_documents

ROWS = ["NA", "007", 'a, "b"\nc', "한국어\u2028日本語"]
CSV = 'id,text\n1,NA\n2,007\n3,"a, ""b""\nc"\n4,한국어\u2028日本語\n'
JSONL = "".join(json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in ROWS)


def write_file(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def write_jsonl(path, rows):
    return write_file(path, "\n".join(map(json.dumps, rows)))


def get_document_texts(corpus, protocol="sliding", per_document=False):
    documents = build_documents(corpus, PROTOCOLS[protocol], per_document)
    return [document.data.decode() for document in documents]
