/* Loading variants into the driver. */
#ifndef QK_KERNEL_H
#define QK_KERNEL_H

#include "driver.h"

/* A variant as one context has it. */
typedef struct qk_instance {
    struct qk_instance *next;
    unsigned long long context;
    CUfunction function;
    int resident_clusters; /* 0 unless the recipe reads it */
} qk_instance;

/* Loads the cubin if this is the variant's first use. */
const qk_instance *qk_instance_of(qk_library *library, const qk_op *op, qk_variant *variant, const qk_visit *visit,
                                  qk_error *error);

void qk_forget_instances(qk_variant *variant);

/* Everything but the grid and the stream. The configuration points into `attributes`. */
CUlaunchConfig qk_launch_config(const qk_variant *variant, CUlaunchAttribute attributes[2]);

#endif
