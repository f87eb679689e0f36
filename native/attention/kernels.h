// The two attention kernels. Each reads a cell once for all the rows of a job, and sums in float32.
//
// They give the same bits, because both follow this order for each stretch:
// 1. A score is `kScoreParts` running sums, of every such dimension, which are then added in neighbouring pairs.
// 2. A weight is e^(score - the stretch's highest), and zero for a masked cell.
// 3. The weights, and the weighted values, are added cell by cell, from zero.
#pragma once

#include "attention/results.h"

namespace fitserve {

// More would cost the kernel for many rows more additions, and fewer the other one more shuffles.
constexpr int kScoreParts = std::min(kLanes, 8);

// Up to `kFewRows`: dot products straight from the cache.
size_t few_rows_scratch(const Operands& operands);
void attend_few_rows(const Operands& operands, const AttentionJob& job, const Sight* sights, uint8_t* scratch,
                     const Results& results);

// Each lane is a row, so both products are broadcasts and the softmax sums nothing across lanes.
size_t many_rows_scratch(const Operands& operands);
void attend_many_rows(const Operands& operands, const AttentionJob& job, const Sight* sights, uint8_t* scratch,
                      const Results& results);

}  // namespace fitserve
