#include "support/device.h"
#include "support/peak.h"

#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>

/* Smaller blocks come from the stream's pool, which makes thousands of small cases cheap. */
enum { POOLED_BYTES = 1 << 26, PEAK_TRIALS = 5 };

static void require_cuda(cudaError_t error, const char *call) {
    if (error != cudaSuccess) {
        fatal("%s: %s", call, cudaGetErrorString(error));
    }
}

#define CUDA(call) require_cuda(call, #call)

static cudaStream_t stream_of(const Device *device) { return device->context.stream; }

static void cuda_wait(Device *device) { CUDA(cudaStreamSynchronize(stream_of(device))); }

static void release_stream(void *device, void *stream, size_t bytes) {
    cuda_wait(device);
    CUDA(cudaStreamDestroy(stream));
}

static void cuda_open(Device *device) {
    int index;
    struct cudaDeviceProp properties;
    CUDA(cudaGetDevice(&index));
    CUDA(cudaGetDeviceProperties(&properties, index));
    snprintf(device->hardware, sizeof device->hardware, "%.200s, sm_%d%d", properties.name,
             properties.major, properties.minor);

    cudaMemPool_t pool;
    uint64_t keep_everything = UINT64_MAX;
    CUDA(cudaDeviceGetDefaultMemPool(&pool, index));
    CUDA(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_everything));

    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    device->context.stream = stream;
    scope_adopt(release_stream, device, stream, 0);
}

static void release_memory(void *device, void *memory, size_t bytes) {
    if (bytes < POOLED_BYTES) {
        CUDA(cudaFreeAsync(memory, stream_of(device)));
    } else {
        CUDA(cudaFree(memory));
    }
}

static void *cuda_allocate(Device *device, size_t bytes) {
    void *memory;
    if (bytes < POOLED_BYTES) {
        CUDA(cudaMallocAsync(&memory, bytes, stream_of(device)));
    } else {
        CUDA(cudaMalloc(&memory, bytes));
    }
    scope_adopt(release_memory, device, memory, bytes);
    return memory;
}

static size_t cuda_room(Device *device) {
    size_t available;
    size_t total;
    CUDA(cudaMemGetInfo(&available, &total));
    return available / 10 * 9;
}

static void cuda_copy(Device *device, void *to, const void *from, size_t bytes) {
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(device)));
}

static void cuda_fill(Device *device, void *memory, int byte, size_t bytes) {
    CUDA(cudaMemsetAsync(memory, byte, bytes, stream_of(device)));
}

static void release_graph(void *device, void *graph, size_t bytes) {
    CUDA(cudaGraphExecDestroy(graph));
}

/* In this capture mode, a call that allocates or synchronises makes the capture fail. */
static void cuda_record(Recording *recording) {
    cudaStream_t stream = stream_of(recording->device);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    recording->work(recording->argument);
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaGraphUpload(executable, stream));
    recording->graph = executable;
    scope_adopt(release_graph, recording->device, executable, 0);
}

typedef struct Timer {
    cudaStream_t stream;
    cudaEvent_t start, stop;
} Timer;

static Timer start_timer(const Device *device) {
    Timer timer = {.stream = stream_of(device)};
    CUDA(cudaEventCreate(&timer.start));
    CUDA(cudaEventCreate(&timer.stop));
    CUDA(cudaEventRecord(timer.start, timer.stream));
    return timer;
}

static double stop_timer(Timer timer) {
    float milliseconds;
    CUDA(cudaEventRecord(timer.stop, timer.stream));
    CUDA(cudaEventSynchronize(timer.stop));
    CUDA(cudaEventElapsedTime(&milliseconds, timer.start, timer.stop));
    CUDA(cudaEventDestroy(timer.start));
    CUDA(cudaEventDestroy(timer.stop));
    return 1e-3 * milliseconds;
}

static double cuda_replay(const Recording *recording) {
    Timer timer = start_timer(recording->device);
    CUDA(cudaGraphLaunch(recording->graph, timer.stream));
    return stop_timer(timer);
}

static Peak cuda_measure_peak(Device *device) {
    Scope scope = scope_open();
    size_t bytes = (size_t)smaller(1 << 30, (int64_t)cuda_room(device) / 4);
    void *from = device_filled(device, 1, bytes);
    void *to = device_allocate(device, bytes);
    Peak peak = {0};
    for (int trial = 0; trial < PEAK_TRIALS; trial++) {
        Timer timer = start_timer(device);
        cuda_copy(device, to, from, bytes);
        cuda_copy(device, from, to, bytes);
        peak.bytes_per_second =
            fmax(peak.bytes_per_second, 4.0 * (double)bytes / stop_timer(timer));

        timer = start_timer(device);
        double fmas = enqueue_cuda_fmas(timer.stream, to);
        CUDA(cudaGetLastError());
        peak.fmas_per_second = fmax(peak.fmas_per_second, fmas / stop_timer(timer));
    }
    scope_close(scope);
    return peak;
}

const Driver cuda_driver = {
    .open = cuda_open,
    .allocate = cuda_allocate,
    .room = cuda_room,
    .copy = cuda_copy,
    .fill = cuda_fill,
    .wait = cuda_wait,
    .record = cuda_record,
    .replay = cuda_replay,
    .measure_peak = cuda_measure_peak,
};
