"""The `search` and `read_document` tools."""

import asyncio
import re
import threading
from collections.abc import Callable
from functools import cache
from weakref import WeakValueDictionary

from engine.language.errors import EngineError
from engine.language.values import Json
from engine.runtime.embeddings import Vectors, get_batch_size, resolve_embedding_model
from engine.runtime.tool import ToolContext, ToolMetadata, define_standard_tool

from .documents import DocumentReader, get_document_format
from .file_index import CorruptIndexError, FileIndex, get_index_filename, open_file_index
from .files import check_read_permission, read_file, require_file
from .output_limits import check_output_size, replace_surrogates
from .search import check_grep_permission, compile_grep_glob, walk_files
from .workspace import Workspace, translate_os_errors

_DEFAULT_LIMIT = 5
_FUSED_MATCH_COUNT = 200  # any other passage has a word score of zero
_PAGE_RANGE_PATTERN = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")
# Concurrent searches of one index take turns, or each would read and pay to embed the same files.
_index_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


@define_standard_tool(
    ToolMetadata(
        "read",
        check_grep_permission,
        read_only=True,
        hermetic=True,
        author_only_inputs=("embeddings",),
        uses_embeddings=True,
    )
)
async def search(context: ToolContext, query: str, glob: str | None, limit: int | None, embeddings: str | None) -> Json:
    model = await resolve_embedding_model(embeddings) if context.embedder else None
    file_search = _FileSearch(context, model, glob)
    lock_key = (asyncio.get_running_loop(), get_index_filename(context, model))
    async with _index_locks.setdefault(lock_key, asyncio.Lock()):
        try:
            return await file_search.find_passages(replace_surrogates(query), limit or _DEFAULT_LIMIT)
        except CorruptIndexError:
            return await file_search.find_passages(replace_surrogates(query), limit or _DEFAULT_LIMIT)
        finally:
            file_search.cancelled.set()


class _FileSearch:
    """One search of the files that match `glob`, by words and, with a `model`, by embeddings."""

    def __init__(self, context: ToolContext, model: str | None, glob: str | None) -> None:
        self.cancelled = threading.Event()  # stops a thread that is still indexing
        self._context = context
        self._model = model
        self._matcher = compile_grep_glob(context, glob)

    async def find_passages(self, query: str, limit: int) -> Json:
        passage_ids, skipped = await self._use_index(self._update_index)
        query_vector = None
        if self._model and query.strip() and passage_ids != []:
            await self._embed_new_passages(self._model)
            (query_vector,) = await self._embed_texts(self._model, [query])

        def rank_passages(index: FileIndex) -> list[Json]:
            ranking = index.rank_passages(query, limit if query_vector is None else _FUSED_MATCH_COUNT, passage_ids)
            if query_vector is not None:
                ranking = index.vectors.fuse_ranking(ranking, query_vector, limit, passage_ids)
            return index.describe_passages(ranking)

        return {"passages": await self._use_index(rank_passages), "skipped": skipped}

    def _update_index(self, index: FileIndex) -> tuple[list[int] | None, list[Json]]:
        """Return the ids of the passages to search, or None for all of them, and the files that were skipped."""
        real_paths = dict(walk_files(self._context, self._matcher, use_gitignore=True))
        get_regex = cache(lambda directory: self._matcher.enter_path(filter(None, directory.split("/"))).filename_regex)

        def matches_glob(path: str) -> bool:
            directory, _, name = path.rpartition("/")
            return bool(get_regex(directory).match(name))

        paths = index.update_files(real_paths, matches_glob, self.cancelled)
        return None if paths is None else index.list_passage_ids(paths), index.list_skipped_files(real_paths)

    async def _embed_new_passages(self, model: str) -> None:
        batch_size = get_batch_size(model)
        while rows := await self._use_index(lambda index: index.vectors.list_unembedded_passages(batch_size)):
            vectors = await self._embed_texts(model, [f"{path}\n{text}" for _, path, text in rows])
            await self._store_vectors([row[0] for row in rows], vectors)

    async def _store_vectors(self, passage_ids: list[int], vectors: Vectors) -> None:
        await self._use_index(lambda index: index.vectors.add_vectors(passage_ids, vectors))

    async def _embed_texts(self, model: str, texts: list[str]) -> Vectors:
        assert self._context.embedder
        return await self._context.embedder.embed_texts(model, texts)

    async def _use_index[T](self, function: Callable[[FileIndex], T]) -> T:
        def call_function() -> T:
            with open_file_index(self._context, self._model) as index:
                return function(index)

        return await asyncio.to_thread(call_function)


@define_standard_tool(ToolMetadata("read", check_read_permission, read_only=True, hermetic=True))
def read_document(context: ToolContext, path: str, pages: str | int | None) -> Json:
    target = Workspace(context, "read").resolve_file(path)
    with translate_os_errors(target):
        require_file(context, target)
    if document_format := get_document_format(path):
        with DocumentReader() as reader:
            texts = [page.text for page in reader.read_pages(str(target.path), str(target), document_format)]
    else:
        texts = [read_file(context, path, None, None)["content"]]
    page_numbers = _parse_page_ranges(f"1-{len(texts)}" if pages in (None, "") else str(pages), len(texts), str(target))
    text = "\n\f".join(texts[number - 1] for number in page_numbers)
    check_output_size(len(text.encode()), f"the text of `{target}`", "read fewer `pages`")
    return {"text": text, "page_count": len(texts)}


def _parse_page_ranges(ranges: str, page_count: int, display_name: str) -> list[int]:
    """Return the sorted page numbers in `ranges`, such as `1-3,7`. A range may end past the last page."""
    page_numbers: set[int] = set()
    for part in ranges.split(","):
        match = _PAGE_RANGE_PATTERN.fullmatch(part)
        if not match or not 1 <= (first := int(match[1])) <= (last := int(match[2] or first)):
            raise EngineError("tool", f"`pages` is `{ranges}`; expected numbers from 1 or ranges, such as `1-3,7`")
        if first > page_count:
            raise EngineError(
                "tool", f"`pages` includes {first}, but the last page of `{display_name}` is {page_count}"
            )
        page_numbers.update(range(first, min(last, page_count) + 1))
    return sorted(page_numbers)
