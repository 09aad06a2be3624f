/* The ggml backend: one accelerator device that works in the CPU's buffers. */
#include <ggml-impl.h>

#include "delta_op.h"
#include "layer.h"

#define NAME "deltafold"

static struct ggml_backend_reg registry;
static struct ggml_backend_device device;

static void announce_once(bool *announced, const char *what) {
    if (!*announced) {
        GGML_LOG_INFO(NAME ": running %s (%s)\n", what, df_backend_name(df_best_cpu()));
        *announced = true;
    }
}

/* The last node of a layer that could not be taken over after all. */
static void multiply(const runner *self, const tensor *y) {
    const float *left = y->src[0]->data;
    const float *right = y->src[1]->data;
    float *product = y->data;
    const int64_t count = ggml_nelements(y);
#pragma omp parallel for num_threads(self->context.threads) schedule(static)
    for (int64_t i = 0; i < count; i++) {
        product[i] = left[i] * right[i];
    }
}

static enum ggml_status run_node(runner *self, tensor *node) {
    if (node->op == GGML_OP_GATED_DELTA_NET) {
        announce_once(&self->has_run_delta_op, "the delta rule alone");
        return run_delta_op(self, node);
    }
    if (node->op != GGML_OP_MUL) {
        GGML_LOG_ERROR(NAME ": cannot run %s\n", ggml_op_desc(node));
        return GGML_STATUS_FAILED;
    }
    if (claimed_state_store(node)) {
        announce_once(&self->has_run_layer, "whole layers");
        return run_layer(self, node);
    }
    multiply(self, node);
    return GGML_STATUS_SUCCESS;
}

static enum ggml_status graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < graph->n_nodes && status == GGML_STATUS_SUCCESS; i++) {
        tensor *node = graph->nodes[i];
        if ((node->flags & GGML_TENSOR_FLAG_COMPUTE) && !ggml_op_is_empty(node->op)) {
            status = run_node(backend->context, node);
        }
    }
    return status;
}

static void graph_optimize(ggml_backend_t backend, struct ggml_cgraph *graph,
                           struct ggml_backend_graph_optimize_params *scheduler) {
    for (int i = 0; i < graph->n_nodes; i++) {
        claim_layer(graph->nodes[i], graph, scheduler);
    }
}

static const char *backend_name(ggml_backend_t backend) { return NAME; }

static void backend_free(ggml_backend_t backend) {
    runner *self = backend->context;
    free(self->context.workspace);
    free(self);
    free(backend);
}

/* With ggml's thread count, OpenMP gives deltafold the very team that ggml's CPU backend has. */
static void set_threads(ggml_backend_t backend, int threads) {
    runner *self = backend->context;
    self->context.threads = MIN(threads > 0 ? threads : GGML_DEFAULT_N_THREADS, DF_MAX_THREADS);
}

static ggml_backend_t init_backend(ggml_backend_dev_t dev, const char *parameters) {
    static ggml_guid guid = {0x6d, 0x1f, 0xc4, 0x92, 0x3b, 0xe7, 0x4a, 0x58,
                             0x9c, 0x05, 0xd1, 0x7e, 0x26, 0xb3, 0x80, 0xfa};
    ggml_backend_t backend = malloc(sizeof *backend);
    runner *self = calloc(1, sizeof *self);
    if (!backend || !self) {
        free(backend);
        free(self);
        return NULL;
    }
    *backend = (struct ggml_backend){.guid = &guid,
                                     .iface = {.get_name = backend_name,
                                               .free = backend_free,
                                               .graph_compute = graph_compute,
                                               .graph_optimize = graph_optimize},
                                     .device = dev,
                                     .context = self};
    set_threads(backend, GGML_DEFAULT_N_THREADS);
    return backend;
}

static const char *device_name(ggml_backend_dev_t dev) { return NAME; }

static const char *device_description(ggml_backend_dev_t dev) {
    return "Gated DeltaNet layers on the CPU";
}

static void device_memory(ggml_backend_dev_t dev, size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = 0;
    *total_bytes = 0;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t dev) {
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void device_properties(ggml_backend_dev_t dev, struct ggml_backend_dev_props *properties) {
    *properties = (struct ggml_backend_dev_props){
        .name = NAME, .description = device_description(dev), .type = device_type(dev)};
}

static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t dev) {
    return ggml_backend_cpu_buffer_type();
}

static bool supports_op(ggml_backend_dev_t dev, const tensor *node) {
    layer found;
    return supports_delta_op(node) || match_layer((tensor *)node, &found);
}

static bool supports_buffer_type(ggml_backend_dev_t dev, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
}

static const char *registry_name(ggml_backend_reg_t reg) { return NAME; }

static size_t device_count(ggml_backend_reg_t reg) { return 1; }

static ggml_backend_dev_t get_device(ggml_backend_reg_t reg, size_t index) { return &device; }

static void *proc_address(ggml_backend_reg_t reg, const char *name) {
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)set_threads : NULL;
}

static struct ggml_backend_device device = {.iface = {.get_name = device_name,
                                                      .get_description = device_description,
                                                      .get_memory = device_memory,
                                                      .get_type = device_type,
                                                      .get_props = device_properties,
                                                      .init_backend = init_backend,
                                                      .get_buffer_type = buffer_type,
                                                      .supports_op = supports_op,
                                                      .supports_buft = supports_buffer_type},
                                            .reg = &registry};

static struct ggml_backend_reg registry = {.api_version = GGML_BACKEND_API_VERSION,
                                           .iface = {.get_name = registry_name,
                                                     .get_device_count = device_count,
                                                     .get_device = get_device,
                                                     .get_proc_address = proc_address}};

/* What ggml looks up after loading GGML_BACKEND_PATH. */
DF_API ggml_backend_reg_t ggml_backend_init(void) { return &registry; }
