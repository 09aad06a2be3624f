/* ggml's tests skip a case unless one backend runs all of its graph, inputs' L2 norms included.
 * This device gives GGML_OP_GATED_DELTA_NET to deltafold's backend, and only the rest to the CPU's.
 */
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

static ggml_backend_dev_t deltafold, cpu;
static struct ggml_backend_device device;
static struct ggml_backend_reg registry;

typedef struct joint_backend {
    struct ggml_backend backend;
    ggml_backend_t deltafold, cpu;
} joint_backend;

static bool is_under_test(const struct ggml_tensor *node) {
    return node->op == GGML_OP_GATED_DELTA_NET;
}

static enum ggml_status graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    const joint_backend *self = backend->context;
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < graph->n_nodes && status == GGML_STATUS_SUCCESS; i++) {
        struct ggml_cgraph node = *graph;
        node.nodes += i;
        node.n_nodes = 1;
        status = ggml_backend_graph_compute(
            is_under_test(graph->nodes[i]) ? self->deltafold : self->cpu, &node);
    }
    return status;
}

static void backend_free(ggml_backend_t backend) {
    joint_backend *self = backend->context;
    ggml_backend_free(self->deltafold);
    ggml_backend_free(self->cpu);
    free(self);
}

static ggml_backend_t init_backend(ggml_backend_dev_t dev, const char *parameters) {
    joint_backend *self = malloc(sizeof *self);
    GGML_ASSERT(self);
    self->deltafold = ggml_backend_dev_init(deltafold, NULL);
    self->cpu = ggml_backend_dev_init(cpu, NULL);
    self->backend = *self->deltafold;
    self->backend.iface.graph_compute = graph_compute;
    self->backend.iface.free = backend_free;
    self->backend.device = dev;
    self->backend.context = self;
    return &self->backend;
}

static bool supports_op(ggml_backend_dev_t dev, const struct ggml_tensor *node) {
    return ggml_backend_dev_supports_op(is_under_test(node) ? deltafold : cpu, node);
}

static const char *device_name(ggml_backend_dev_t dev) { return "deltafold+CPU"; }

static ggml_backend_dev_t get_device(ggml_backend_reg_t reg, size_t index) { return &device; }

ggml_backend_reg_t ggml_backend_init(void) {
    ggml_backend_reg_t loaded = ggml_backend_load(BACKEND_PATH);
    GGML_ASSERT(loaded);
    deltafold = ggml_backend_reg_dev_get(loaded, 0);
    cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);

    device = *deltafold;
    device.iface.get_name = device_name;
    device.iface.init_backend = init_backend;
    device.iface.supports_op = supports_op;
    device.reg = &registry;
    registry = *loaded;
    registry.iface.get_device = get_device;
    registry.iface.get_proc_address = NULL;
    return &registry;
}
