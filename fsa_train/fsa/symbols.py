"""Symbol tables, which map the integer labels of arcs to strings and back."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Self

from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike, read_text
from fsa_train.common.text import split_fields

EPSILON = "<eps>"
FIRST_HASHED_ID = 1 << 30  # Hashed ids fill the upper half of the positive int32 range.


class HashedId(int):
    """The id of a symbol that is in no table: a hash that is the same in every process.

    Attributes:
        symbol: The symbol. Lists and pickles preserve it, but a tensor keeps only the integer.
    """

    symbol: str

    def __new__(cls, symbol: str) -> Self:
        id = super().__new__(cls, FIRST_HASHED_ID + zlib.crc32(symbol.encode()) % FIRST_HASHED_ID)
        id.symbol = symbol
        return id

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self.symbol,)


class SymbolTable:
    """A two-way mapping between symbols and consecutive integer ids, like Kaldi's `words.txt`.

    `table[id]` is a symbol and `table.id(symbol)` is its id. Ids start at 0 and never change.
    A table also supports `len`, `symbol in table`, and iteration over its symbols in order of id.

    Args:
        symbols: The symbols in order of id. By default, the table holds only `<eps>`.
    """

    def __init__(self, symbols: Iterable[str] = (EPSILON,)) -> None:
        self._symbols = list(symbols)
        self._ids = {symbol: id for id, symbol in enumerate(self._symbols)}

    @staticmethod
    def load(path: PathLike) -> "SymbolTable":
        """Read a table in the text format of Kaldi and OpenFst.

        Args:
            path: A file of `SYMBOL ID` lines, in any order. If the id 0 is missing, its symbol is
                `<eps>`. Any other missing id gets a placeholder, such as `<7>`.

        Raises:
            InputError: The file is unreadable, a line is malformed, or an id has two symbols.
        """
        symbols_by_id: dict[int, str] = {}
        lines = read_text(path).split("\n")
        # The table is dense, so one damaged id could otherwise exhaust the memory.
        max_id = 10 * len(lines) + 1000
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            fields = split_fields(line)
            if len(fields) != 2 or not fields[1].isdecimal() or int(fields[1]) > max_id:
                raise InputError(
                    f"{path}:{line_number}: expected SYMBOL ID, with an ID from 0 to {max_id}, "
                    f"not {line.strip()!r}"
                )
            symbol, id = fields
            existing_symbol = symbols_by_id.setdefault(int(id), symbol)
            if existing_symbol != symbol:
                raise InputError(f"{path}:{line_number}: id {id} is already {existing_symbol!r}")
        symbols_by_id.setdefault(0, EPSILON)
        return SymbolTable(symbols_by_id.get(id, f"<{id}>") for id in range(max(symbols_by_id) + 1))

    def to_str(self) -> str:
        """Return the table as `SYMBOL ID` lines, the format that `load` reads."""
        return "".join(f"{symbol} {id}\n" for id, symbol in enumerate(self))

    def add(self, symbol: str) -> int:
        """Return the id of `symbol`, first appending it to the table if it is new."""
        if symbol not in self._ids:
            self._ids[symbol] = len(self._symbols)
            self._symbols.append(symbol)
        return self._ids[symbol]

    def make_extension(self, symbols: Iterable[str] = ()) -> "SymbolTable":
        """Return a table with the new `symbols` appended. This one is not changed or copied."""
        return _ExtendedTable(self, symbols)

    def id(self, symbol: str) -> int:
        """Return the id of `symbol`, or raise a `KeyError` if the table does not have it."""
        return self._ids[symbol]

    def get_symbols(self, ids: Iterable[int]) -> list[str]:
        """Return the symbol of each of `ids`."""
        return [self[id] for id in ids]

    def __getitem__(self, id: int) -> str:
        """Return the symbol with this id, or raise an `IndexError` if there is none."""
        return id.symbol if type(id) is HashedId else self._symbols[id]

    def __contains__(self, symbol: str) -> bool:
        """Return whether the table has `symbol`."""
        return symbol in self._ids

    def __iter__(self) -> Iterator[str]:
        """Iterate over the symbols in order of id."""
        return iter(self._symbols)

    def __len__(self) -> int:
        """Return the number of symbols."""
        return len(self._symbols)

    def __repr__(self) -> str:
        return f"SymbolTable({len(self)} symbols)"


class _ExtendedTable(SymbolTable):
    """The symbols of a base table, followed by additional ones.

    Symbols that are later added to the base table are not visible. `_symbols` and `_ids` hold
    only the additional symbols, numbered from 0.
    """

    def __init__(self, base: SymbolTable, symbols: Iterable[str]) -> None:
        super().__init__(())
        self._base = base
        self._base_size = len(base)
        for symbol in symbols:
            self.add(symbol)

    def add(self, symbol: str) -> int:
        if symbol not in self:
            super().add(symbol)
        return self.id(symbol)

    def id(self, symbol: str) -> int:
        return self._base_size + self._ids[symbol] if symbol in self._ids else self._base.id(symbol)

    def __getitem__(self, id: int) -> str:
        if type(id) is HashedId:
            return id.symbol
        index = id + len(self) if id < 0 else id
        if index < self._base_size:
            return self._base[index]
        return self._symbols[index - self._base_size]

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._ids or (
            symbol in self._base and self._base.id(symbol) < self._base_size
        )

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(itertools.islice(self._base, self._base_size), self._symbols)

    def __len__(self) -> int:
        return self._base_size + len(self._symbols)
