// A ragged batch: sequences whose queries are packed end to end, and whose keys are packed too or lie in pages.
//
// Its offsets, lengths and page table are on the device, and may hold anything. A packed array's batch stride is that
// of its rows, so a sequence's first token serves as its batch index. A cache's batch index is the page.
#pragma once
#include "attention/job.cuh"
#include "common/team.cuh"

namespace gk {

// An Early load is volatile and so bypasses L1: a kernel may make it before its PDL wait, and still see a later write.
template <bool Early, class T> __device__ inline T load_index(const void *at) {
  return *static_cast<pick<Early, const volatile T *, const T *>>(at);
}

// A vector of i32 or i64.
struct Indices {
  const u8 *data;
  i64 step, size;  // in bytes; the size is zero if there is none

  template <bool Early = false> __device__ i64 at(int i) const {
    return size == 4 ? load_index<Early, i32>(data + i * step) : load_index<Early, i64>(data + i * step);
  }
};

struct Sequence {
  int first_query, queries;
  int keys_at;  // its first key, or its row of the page table
  int keys;     // negative if its offsets are invalid

  __device__ bool invalid() const { return keys < 0; }
};

// `queries` counts the tokens of all sequences, and `keys` is the most that one can have.
template <class Config> struct RaggedJob : ExtendedJob<Config> {
  using T = typename Config::Element;
  using Page = typename Config::Page;
  using Base = ExtendedJob<Config>;
  using Base::paged, Base::queries, Base::keys;

  i64 sequences;
  Indices q_offsets, k_offsets;  // without the first, each sequence has one query
  Matrix<const Page> table;
  i64 pages;
  Divisor page_size;

  // How many sequences come before the first invalid offset of the queries. By a whole warp.
  template <bool Early = false> __device__ int valid_sequences() const {
    int found = sequences;
    if (!q_offsets.size) return found;
#pragma unroll 2
    for (int i = threadIdx.x % 32; i < sequences; i += 32) {
      i64 first = q_offsets.at<Early>(i), end = q_offsets.at<Early>(i + 1);
      if (first < 0 || end < first || end > queries) found = min(found, i);
    }
    return LaneReduction<32>::reduce(found, [](int a, int b) { return min(a, b); });
  }

  // One of those.
  template <bool Early = false> __device__ Sequence sequence(int i) const {
    Sequence s = {i, 1, i};
    if (q_offsets.size) s.first_query = q_offsets.at<Early>(i), s.queries = q_offsets.at<Early>(i + 1) - s.first_query;
    if constexpr (paged) {
      s.keys =
          min(max(Indices{this->lengths, this->length_step, this->length_size}.template at<Early>(i), i64(0)), keys);
    } else {
      i64 first = k_offsets.at<Early>(i), end = k_offsets.at<Early>(i + 1);
      bool valid = first >= 0 && end >= first && end <= keys;
      s.keys_at = valid ? first : 0, s.keys = valid ? end - first : -1;
    }
    return s;
  }

  template <class Index> __device__ VisibleRange<Index> visible(const Sequence &s) const {
    int valid = max(s.keys, 0);
    int diagonal = this->alignment == top_left ? 1 : this->alignment == bottom_right ? valid - s.queries + 1 : valid;
    return {valid, diagonal, Index(this->window)};
  }

  // How many keys a sequence's queries see between them.
  __device__ int visible_keys(const Sequence &s) const {
    auto range = visible<int>(s);
    return max(range.end(s.queries - 1) - range.begin(0), 0);
  }

  template <bool Early = false> __device__ Page page_of(int row, u32 key) const {
    return load_index<Early, Page>(table.at(row, page_size.quotient(key)));
  }
  __device__ bool is_page(Page page) const { return u64(i64(page)) < u64(pages); }

  // Whether the keys from `begin` up to `end` cannot all be found. By a whole warp.
  __device__ bool lacks_keys(const Sequence &s, int begin, int end) const {
    bool lacks = s.invalid();
    if (paged && begin < end) {
      for (u32 i = page_size.quotient(u32(begin)) + threadIdx.x % 32; i <= page_size.quotient(u32(end - 1)); i += 32)
        lacks |= !is_page(*table.at(s.keys_at, i));
    }
    return __any_sync(~0u, lacks);
  }

  // Where one that can be found lies in k or v.
  template <class Cache>
  __device__ const Cache *row_of(const Heads<const Cache> &heads, const Sequence &s, i64 kv_head, u32 key) const {
    if constexpr (paged) return heads.at(page_of(s.keys_at, key), kv_head, page_size.remainder(key));
    else return heads.at(s.keys_at, kv_head, key);
  }

  // Writes the rows that are in no sequence: as if they saw no key or, from an invalid offset on, NaN. By a whole grid.
  __device__ void fill_other_rows(int valid) const {
    i64 first = q_offsets.at(0), end = q_offsets.at(valid);
    bool invalid = valid < sequences;
    if (first < 0 || first > queries) first = end = 0, invalid = true;
    u32 heads = this->group.value * this->kv_heads.value, warps = blockDim.x / 32, lane = threadIdx.x % 32;
    for (u32 i = blockIdx.x * warps + threadIdx.x / 32; i < (first + queries - end) * heads; i += gridDim.x * warps) {
      u32 token = i / heads, head = i % heads;
      bool spoiled = invalid && token >= first;
      if (token >= first) token += end - first;
      T value = convert<T>(spoiled ? not_a_number<f32>() : 0.0f);
      for (i64 j = lane; j < this->head_dim_v; j += 32) *this->out.at(0, head, token, j) = value;
      if (this->has_lse && lane == 0) *this->lse.at(0, head, token) = spoiled ? not_a_number<f32>() : -infinity<f32>();
    }
  }
};

}  // namespace gk
