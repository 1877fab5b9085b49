"""Static types for arrays with named columns, so that mypy refuses one table's column on another table.

Kernels check no index, and such a mix-up would silently read the wrong number. Nothing is an instance of these
classes: at run time the arrays are NumPy's, torch's or CUDA's, and the columns are plain integers.
"""
# mypy: disable-error-code="empty-body, no-overload-impl, overload-overlap, override"

from types import EllipsisType
from typing import Any, Self, overload

import numpy as np
from torch import Tensor

# These indices name no single column, so they are not checked.
type Many = slice | Tensor | np.ndarray | list[Any] | None
type RowCells[Column] = Many | tuple[object, Column | Many] | tuple[object, Column | Many, Column | Many]
type TableCells[Column] = (
    Many | tuple[Many, object] | tuple[EllipsisType, Column | Many] | tuple[object, object, Column | Many]
)


class Row[Column]:
    """An array of shape (columns,)."""

    def __getitem__(self, column: Column | slice) -> Any: ...
    def __setitem__(self, column: Column, value: Any) -> None: ...
    def __len__(self) -> int: ...
    def __getattr__(self, name: str) -> Any: ...


class Table[Column]:
    """An array of shape (rows, columns)."""

    @overload
    def __getitem__(self, row: int) -> Row[Column]: ...
    @overload
    def __getitem__(self, rows: slice) -> Self: ...
    @overload
    def __getitem__(self, cell: tuple[object, Column | slice]) -> Any: ...
    def __setitem__(self, cell: tuple[object, Column], value: Any) -> None: ...
    def __len__(self) -> int: ...
    def __getattr__(self, name: str) -> Any: ...


class RowBatch[Column](Any):
    """A row for each env, of shape (envs, columns). Outside kernels it is a tensor, and can be used as one."""

    @overload
    def __getitem__(self, env: int) -> Row[Column]: ...
    @overload
    def __getitem__(self, cells: RowCells[Column]) -> Any: ...
    def __setitem__(self, cells: RowCells[Column], value: Any) -> None: ...


class TableBatch[Column](Any):
    """A table for each env or agent, of shape (envs, rows, columns). It too can be used as a tensor."""

    @overload
    def __getitem__(self, env: int) -> Table[Column]: ...
    @overload
    def __getitem__(self, row: tuple[int, int]) -> Row[Column]: ...
    @overload
    def __getitem__(self, cells: TableCells[Column]) -> Any: ...
    def __setitem__(self, cells: TableCells[Column], value: Any) -> None: ...
