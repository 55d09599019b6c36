"""A file of bound arrays beside an exported source, and the C that loads it.

The file has a line of text that names the code which it fits, a checksum of 8 bytes, and then the arrays.
"""

import hashlib
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.hardware import round_up
from ..lines import WIDTH
from ..names import comment

MAGIC = b"schedconv weights "
LOADED = "loaded"  # the launcher's parameter
_ALIGNMENT = 256  # as cudaMalloc gives

_STATUS = """\
#ifndef SCHEDCONV_STATUS
#define SCHEDCONV_STATUS
typedef enum {
  SCHEDCONV_LOADED,
  SCHEDCONV_UNREADABLE,  // the file is missing, or cannot be read
  SCHEDCONV_FOREIGN,     // it is no weights file, or was exported with other code
  SCHEDCONV_CUT_SHORT,
  SCHEDCONV_DAMAGED,     // it fails its checksum, or is too long
  SCHEDCONV_NO_MEMORY,   // on the host or the device
  SCHEDCONV_CUDA_FAILED  // and cudaGetLastError() says how
} schedconv_status;
#endif"""
_READ = """\
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static schedconv_status read_open_file(FILE* file, uint64_t* words) {{
  static const char fits[] = "{line}\\n";
  const size_t count = {words};
  char line[sizeof fits - 1];
  uint64_t checksum;
  if (memcmp(line, fits, fread(line, 1, sizeof line, file))) return SCHEDCONV_FOREIGN;
  if (fread(&checksum, 8, 1, file) != 1 || fread(words, 8, count, file) != count) return SCHEDCONV_CUT_SHORT;
  for (size_t i = 0; i < count; ++i) checksum -= words[i] * (2 * i + 1);
  return checksum || fgetc(file) != EOF ? SCHEDCONV_DAMAGED : SCHEDCONV_LOADED;
}}

static schedconv_status read_file(const char* path, char* arrays) {{
  FILE* const file = path ? fopen(path, "rb") : NULL;
  if (!file) return SCHEDCONV_UNREADABLE;
  schedconv_status status = read_open_file(file, (uint64_t*)arrays);
  if (ferror(file)) status = SCHEDCONV_UNREADABLE;
  fclose(file);
  return status;
}}
"""
_LOAD_C = """
schedconv_status {name}_load_weights(const char* path, {name}_weights** loaded) {{
  *loaded = NULL;
  {name}_weights* const made = malloc(sizeof *made + 63 + {nbytes});
  if (!made) return SCHEDCONV_NO_MEMORY;
  made->on_host = (char*)(made + 1) + -(uintptr_t)(made + 1) % 64;
  const schedconv_status status = read_file(path, made->on_host);
  if (status) free(made);
  else *loaded = made;
  return status;
}}

void {name}_free_weights({name}_weights* loaded) {{ free(loaded); }}"""
_LOAD_CUDA = """
static cudaError_t upload({name}_weights* made, const char* arrays) {{
  memcpy(made->on_host, arrays, sizeof made->on_host);
  RETURN_IF_FAILED(cudaGetDevice(&made->device));
  RETURN_IF_FAILED(cudaMalloc((void**)&made->on_device, {nbytes}));
  RETURN_IF_FAILED(cudaMemcpy(made->on_device, arrays, {nbytes}, cudaMemcpyHostToDevice));
  return cudaStreamSynchronize(0);  // the copy may return before it has landed
}}

extern "C" schedconv_status {name}_load_weights(const char* path, {name}_weights** loaded) {{
  *loaded = nullptr;
  {name}_weights* const made = ({name}_weights*)calloc(1, sizeof *made);
  char* const arrays = (char*)malloc({nbytes});
  schedconv_status status = made && arrays ? read_file(path, arrays) : SCHEDCONV_NO_MEMORY;
  if (const cudaError_t error = status ? cudaSuccess : upload(made, arrays))
    status = error == cudaErrorMemoryAllocation ? SCHEDCONV_NO_MEMORY : SCHEDCONV_CUDA_FAILED;
  free(arrays);
  if (status) {name}_free_weights(made);
  else *loaded = made;
  return status;
}}

extern "C" void {name}_free_weights({name}_weights* loaded) {{
  if (loaded && loaded->on_device) {{
    // Calls may still be reading them, on any stream of their device.
    int current = loaded->device;
    cudaGetDevice(&current);
    cudaSetDevice(loaded->device);
    cudaDeviceSynchronize();
    cudaFree(loaded->on_device);
    cudaSetDevice(current);
  }}
  free(loaded);
}}"""


class WeightsFile:
    """A file of the `arrays` that some `code` reads. That is its kernels, and the shapes that it is fixed to.

    The arrays that go `by_value` stay on the host. For C, that is None.
    """

    def __init__(
        self, name: str, arrays: Mapping[str, NDArray[Any]], code: Iterable[str], by_value: set[str] | None
    ) -> None:
        self.name, self._arrays, self._cuda = name, arrays, by_value is not None
        self.places: dict[str, str] = {}  # each array's address, in C
        self._offsets: dict[str, int] = {}
        on_host, end, self._host_bytes = arrays.keys() if by_value is None else by_value, 0, 1
        for key in sorted(arrays, key=lambda key: key not in on_host):
            self._offsets[key], self.places[key] = end, f"{LOADED}->on_{'host' if key in on_host else 'device'} + {end}"
            end += round_up(arrays[key].nbytes, _ALIGNMENT)
            self._host_bytes = max(end * (key in on_host), self._host_bytes)
        self._nbytes = max(end, _ALIGNMENT)
        # It leaves out the values, so a model that is trained further needs no new build.
        layout = [(key, arrays[key].dtype.name, arrays[key].shape, offset) for key, offset in self._offsets.items()]
        self._line = MAGIC.decode() + hashlib.sha256(repr((layout, *code)).encode()).hexdigest()[:32]

    def contents(self) -> bytes:
        words = np.zeros(self._nbytes // 8, "<u8")
        for key, offset in self._offsets.items():
            data = np.frombuffer(self._arrays[key].tobytes(), "uint8")
            words.view("uint8")[offset : offset + data.size] = data
        checksum = int(words @ np.arange(1, 2 * words.size, 2, dtype="uint64"))
        return b"".join([f"{self._line}\n".encode(), checksum.to_bytes(8, "little"), words.data])

    def declarations(self) -> list[str]:
        """The lines that the header gains."""
        name = self.name
        load = f"Reads {name}.weights from `path`{' onto the current device' * self._cuda}, and sets *loaded to a copy "
        load += "that any number of calls and threads may share. After a failure, it is null and nothing is held."
        free = "Frees a copy" + (", once its device is idle" if self._cuda else " that no call is using")
        return [
            *(_STATUS, "", f"typedef struct {name}_weights {name}_weights;", ""),
            *map(comment, textwrap.wrap(load, WIDTH - 3)),
            f"schedconv_status {name}_load_weights(const char* path, {name}_weights** loaded);",
            *("", comment(f"{free}. A null one is ignored."), f"void {name}_free_weights({name}_weights* loaded);", ""),
        ]

    def struct(self) -> str:
        fields = f"int device; char* on_device; char on_host[{self._host_bytes}];" if self._cuda else "char* on_host;"
        return f"struct {self.name}_weights {{ {fields} }};"

    def loader(self) -> str:
        """The end of the source, where the headers that it includes meet none of the user's names."""
        text = _READ + (_LOAD_CUDA if self._cuda else _LOAD_C)
        return text.format(name=self.name, line=self._line, nbytes=self._nbytes, words=self._nbytes // 8)
