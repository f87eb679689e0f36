// The two attention kernels. Each reads a cell once for all the rows of a job, and sums in float32.
#pragma once

#include "attention/results.h"

namespace fitserve {

// Up to `kFewRows`: dot products straight from the cache.
size_t few_rows_scratch(const Operands& operands);
void attend_few_rows(const Operands& operands, const AttentionJob& job, uint8_t* scratch, const Results& results);

// Each lane is a row, so both products are broadcasts and the softmax sums nothing across lanes.
size_t many_rows_scratch(const Operands& operands);
void attend_many_rows(const Operands& operands, const AttentionJob& job, uint8_t* scratch, const Results& results);

}  // namespace fitserve
