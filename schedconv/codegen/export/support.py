"""The host code that a launcher may call. A file holds only the parts that it uses."""

SUPPORT = {
    "RETURN_IF_FAILED": """\
#define RETURN_IF_FAILED(call) \\
  if (const cudaError_t failure_ = (call)) return failure_""",
    "divide_down": "int64_t divide_down(int64_t i, int64_t n) { return i / n - (i % n < 0); }",
    "modulo_down": "int64_t modulo_down(int64_t i, int64_t n) { return i % n + (i % n < 0) * n; }",
    "overlap": """\
bool overlap(const void* a, double a_bytes, const void* b, double b_bytes) {
  const uintptr_t first = (uintptr_t)a, second = (uintptr_t)b;
  return a_bytes > 0 && b_bytes > 0 && (first <= second ? second - first < a_bytes : first - second < b_bytes);
}""",
    "aligned": "bool aligned(const void* array, int bytes) { return (uintptr_t)array % bytes == 0; }",
    "Scratch": """\
// Device memory for one call, taken and given back in the order of its stream.
template <class T>
struct Scratch {
  T* elements = nullptr;
  cudaStream_t stream = nullptr;
  cudaError_t allocate(size_t count, cudaStream_t on) {
    stream = on;
    return count ? cudaMallocAsync((void**)&elements, count * sizeof(T), stream) : cudaSuccess;
  }
  ~Scratch() { if (elements) cudaFreeAsync(elements, stream); }
};""",
    "Turn": """\
// A __constant__ symbol holds one call's values at a time, so calls on different streams take turns on the GPU.
class Turn {
  static inline std::mutex mutex;
  static inline std::map<int, cudaEvent_t> last_use;  // on each device
  std::lock_guard<std::mutex> lock{mutex};
  cudaEvent_t event = nullptr;
  cudaStream_t stream = nullptr;

 public:
  cudaError_t wait(cudaStream_t on) {
    cudaStreamCaptureStatus capture;
    RETURN_IF_FAILED(cudaStreamIsCapturing(on, &capture));
    if (capture != cudaStreamCaptureStatusNone) return cudaSuccess;
    int device;
    RETURN_IF_FAILED(cudaGetDevice(&device));
    if (!last_use[device]) RETURN_IF_FAILED(cudaEventCreateWithFlags(&last_use[device], cudaEventDisableTiming));
    event = last_use[device], stream = on;
    return cudaStreamWaitEvent(stream, event);
  }
  ~Turn() { if (event) cudaEventRecord(event, stream); }
};""",
    "encode_map": """\
// Describes an array, and a box of elements `steps` apart in it, to the bulk copy engine. Axes go innermost first.
// The driver's function is looked up, so that there is no libcuda to link.
template <int RANK>
cudaError_t encode_map(TensorMap& map, const void* array, int element_bytes, int64_t pitch,
                       const int64_t (&shape)[RANK], const uint32_t (&box)[RANK], const uint32_t (&steps)[RANK],
                       int swizzle_bytes = 0) {
  void* found = nullptr;
  RETURN_IF_FAILED(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault));
  if (!found) return cudaErrorNotSupported;
  const auto encode = (int (*)(void*, int, uint32_t, const void*, const int64_t*, const int64_t*, const uint32_t*,
                               const uint32_t*, int, int, int, int))found;
  int64_t strides[RANK];
  uint32_t spans[RANK];
  for (int d = 0; d < RANK; ++d) {
    strides[d] = d ? strides[d - 1] * shape[d] : element_bytes * pitch;
    spans[d] = box[d] * steps[d];
  }
  const int type = element_bytes == 8 ? 4 : element_bytes / 2;  // the unsigned one of that size
  const int swizzle = swizzle_bytes == 128 ? 3 : swizzle_bytes / 32;
  const int interleave = 0, promote_128_bytes = 2, fill_with_zeros = 0;
  if (encode(&map, type, RANK, array, shape, strides, spans, steps, interleave, swizzle, promote_128_bytes,
             fill_with_zeros))
    return cudaErrorInvalidValue;
  // Drivers up to CUDA 13.1 may set a bit that suits only large arrays; Blackwell then reaches out of bounds.
  int driver;
  RETURN_IF_FAILED(cudaDriverGetVersion(&driver));
  if (driver <= 13010 && strides[RANK - 1] < 128 << 10) map.opaque[1] &= ~(1ull << 21);
  return cudaSuccess;
}""",
    "fit_the_chip": """\
// Cuts a persistent kernel's grid down to the blocks that the chip holds at once.
template <class Kernel>
cudaError_t fit_the_chip(int64_t& blocks, int64_t most, Kernel kernel, int threads, int shared_bytes) {
  int device, multiprocessors, each;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  RETURN_IF_FAILED(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  RETURN_IF_FAILED(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes));
  blocks = std::min({blocks, most, int64_t(std::max(each, 1)) * multiprocessors});
  return cudaSuccess;
}""",
    "spare_the_cache": """\
// Past `most` resident blocks, shared memory would leave L1 too little for the loads in flight.
template <class Kernel>
cudaError_t spare_the_cache(Kernel kernel, int threads, int shared_bytes, int most, int percent) {
  int each;
  RETURN_IF_FAILED(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes));
  if (each <= most) return cudaSuccess;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent);
}""",
    "launch": """\
template <bool EARLY = false, class... Parameters, class... Arguments>  // whether it waits for the last one itself
cudaError_t launch(void (*kernel)(Parameters...), int64_t x, int64_t y, int64_t z, int threads, int shared_bytes,
                   cudaStream_t stream, const Arguments&... arguments) {
  if (x > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (!x || !y || !z) return cudaSuccess;  // a scatter of no terms
  cudaLaunchConfig_t shape = {};
  shape.gridDim = dim3(x, y, z), shape.blockDim = dim3(threads);
  shape.dynamicSmemBytes = shared_bytes, shape.stream = stream;
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  shape.attrs = &early, shape.numAttrs = EARLY;
  return cudaLaunchKernelEx(&shape, kernel, arguments...);
}""",
}
INCLUDES = {"Turn": ("map", "mutex"), "fit_the_chip": ("algorithm",)}
