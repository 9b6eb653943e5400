// Attention between its matrix products: the relative shift, the mask, the softmax and dropout.
//
// Scores are (heads, B, padded, padded), and the scores by offset (heads, B, padded, 2 padded), where
// `padded` is the frames rounded up for cuBLAS. blockIdx.x picks the head and the utterance.

#include "common.cuh"

struct Query {
    int number, utterance;
    Index start;      // of its row of scores
    Index shifted;    // of the same keys among the scores by offset
    int dropout_row;  // its row in (B, heads, frames), the plain form's layout

    __device__ Query(Index batch, Index frames, Index padded)
        : number(blockIdx.y * blockDim.y + threadIdx.y), utterance(blockIdx.x % (unsigned)batch) {
        unsigned head = blockIdx.x / (unsigned)batch, heads = gridDim.x / (unsigned)batch;
        start = (blockIdx.x * padded + number) * padded;
        shifted = 2 * start + frames - 1 - number;
        dropout_row = (utterance * heads + head) * frames + number;
    }
};

// Overwrites the content's `scores` with the probabilities. `dropped` is null without dropout.
// `mask` is (B, mask_rows, frames), with one row for all queries or one for each.
template <class T>
__global__ void shifted_softmax(
    Index batch, Index frames, Index padded, float scale, Index seed, Index threshold, float gain,
    T* __restrict__ scores, const T* __restrict__ by_offset, const bool* __restrict__ mask,
    Index mask_rows, T* __restrict__ dropped) {
    Query query(batch, frames, padded);
    if (query.number >= padded) return;
    int keys = query.number < frames ? frames : 0;
    mask += (query.utterance * mask_rows + (mask_rows > 1 && keys ? query.number : 0)) * frames;
    auto score = [&](int key) {
        float sum = scores[query.start + key].get() + by_offset[query.shifted + key].get();
        return sum * scale + (mask[key] ? (float)MASKED_SCORE : 0.0f);
    };
    LogSumExp row;
#pragma unroll 4
    for (int key = threadIdx.x; key < keys; key += blockDim.x) {
        float own = score(key);
        row.raise_to(own), row.add(own);
    }
    row.merge_row();
    Dropout dropout(seed, threshold, gain, query.dropout_row);
    float inverse = 1.0f / row.sum;
    for (int key = threadIdx.x; key < padded; key += blockDim.x) {
        // Rounding may differ between the two passes, so the difference is kept from rising above 0.
        float difference = key < keys ? score(key) - row.peak : 0.0f;
        float probability = key < keys ? __expf(difference > 0.0f ? 0.0f : difference) * inverse : 0.0f;
        scores[query.start + key].set(probability);
        if (dropped) dropped[query.start + key].set(probability * dropout.factor(key));
    }
}

// Overwrites `grad`, that of the dropped probabilities, with that of the scores, and gives `dropped`
// again. A row's weighted mean is taken in float32 from the very probabilities that then multiply it,
// so the row sums to zero. Fused attention takes it from its 16-bit output, with which models diverge.
template <class T>
__global__ void shifted_softmax_gradient(
    Index batch, Index frames, Index padded, float scale, Index seed, Index threshold, float gain,
    const T* __restrict__ probabilities, T* __restrict__ grad, T* __restrict__ grad_by_offset,
    T* __restrict__ dropped) {
    Query query(batch, frames, padded);
    if (query.number >= padded) return;
    int keys = query.number < frames ? frames : 0;
    Dropout dropout(seed, threshold, gain, query.dropout_row);
    probabilities += query.start, grad += query.start;
    float total = 0.0f, weighted = 0.0f;
#pragma unroll 4
    for (int key = threadIdx.x; key < keys; key += blockDim.x) {
        total += probabilities[key].get();
        weighted += probabilities[key].get() * (grad[key].get() * dropout.factor(key));
    }
    float mean = row_sum(weighted) / row_sum(total);
    for (int key = threadIdx.x; key < padded; key += blockDim.x) {
        float probability = probabilities[key].get(), factor = dropout.factor(key);
        float own = key < keys ? scale * probability * (grad[key].get() * factor - mean) : 0.0f;
        grad[key].set(own);
        if (key < keys) grad_by_offset[query.shifted + key].set(own);
        if (dropped) dropped[query.start + key].set(probability * factor);
    }
    int first = frames - 1 - query.number;  // the offsets that belong to no key have no gradient
    for (int offset = threadIdx.x; offset < 2 * padded; offset += blockDim.x)
        if (offset < first || offset >= first + keys) grad_by_offset[2 * query.start + offset].set(0.0f);
}
