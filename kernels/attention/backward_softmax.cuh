// The softmax's part of the backward pass on tensor cores: from accumulator fragments (common/mma.cuh) of the products
// S and dP to P and dS, in place. A warp has 16 queries by some keys or, if Transposed, 16 keys by some queries.
#pragma once
#include "attention/backward_job.cuh"
#include "attention/softmax.cuh"

namespace gk {

constexpr f32 log2_e = 1.44269504088896340736f;

// What a backward pass's kernels tell each other. It starts as zeros.
struct BackwardState {
  u32 drawn;      // work tiles, by persistent blocks
  u32 has_bases;  // some log-sum-exp was too large to give probabilities, so all statistics are computed again
};

// A statistic of the queries in a transposed fragment's columns, from shared memory, and of those in a plain one's
// rows.
template <int Columns> struct ByColumn {
  f32 own[Columns / 4];

  __device__ explicit ByColumn(const f32 *all) {
#pragma unroll
    for (int i = 0; i < Columns / 4; i += 2)
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(own[i]), "=f"(own[i + 1])
                   : "r"(shared_address(all + first_column()) + 16 * i)
                   : "memory");
  }

  __device__ f32 operator()(int i) const { return own[i % (Columns / 2) / 4 * 2 + i % 2]; }
};
struct ByRow {
  f32 rows[2];

  __device__ f32 operator()(int i) const { return rows[row_of(i)]; }
};

// A bit for each of a lane's accumulators in so many columns. The lower row's are in the high halves of the words.
template <int Columns> struct FragmentBits {
  u32 words[(Columns + 63) / 64] = {};

  __device__ static constexpr int place(int i) { return 16 * row_of(i) + i % 32 / 4 * 2 + i % 2; }
  __device__ bool operator()(int i) const { return words[i / 32] >> place(i) & 1; }
  __device__ void add(int i, u32 bits) { words[i / 32] |= bits << place(i); }

  // Keeps the compiler from holding them apart, a register each.
  __device__ void settle() {
#pragma unroll
    for (u32 &word : words) asm volatile("" : "+r"(word));
  }
};

template <class Job, int Columns, bool Transposed> struct SoftmaxGradient {
  using Mask = typename Job::Mask;

  // Where a fragment is: the warp's first row and first column. In an `edge`, some query does not see some key.
  struct Place {
    const Extent &extent;
    int head, row, column;
    bool edge;
    FragmentBits<Columns> shown, kept;  // by a boolean mask, and by dropout

    __device__ int row_at(int i) const { return row + threadIdx.x % 32 / 4 + 8 * row_of(i); }
    __device__ int column_at(int i) const { return column + first_column() + column_of(i); }
    __device__ int query(int i) const { return Transposed ? column_at(i) : row_at(i); }
    __device__ int key(int i) const { return Transposed ? row_at(i) : column_at(i); }
  };

  const Job &job;
  bool has_bases, prescaled;
  f32 multiplier, gain;

  __device__ SoftmaxGradient(const Job &job, bool has_bases) : job(job), has_bases(has_bases) {
    Log2Scale log2_scale(job);
    prescaled = log2_scale.prescaled || has_bases, multiplier = prescaled ? log2_e : log2_scale.multiplier;
    gain = job.gain();
  }

  // Calls visit(i, entry) with the mask's entries for the accumulators from Begin up to End.
  template <int Begin, int End, class Visit> __device__ void read_mask(const Place &at, Visit visit) const {
    i64 across = Transposed ? job.mask.column : job.mask.row, along = Transposed ? job.mask.row : job.mask.column;
    int last_row = (Transposed ? job.keys : job.queries) - 1,
        columns = (Transposed ? job.queries : job.keys) - at.column_at(0);
    const Mask *mask = job.mask.at(at.extent.batch, at.head, 0) + at.column_at(Begin) * along;
    const Mask *rows[] = {mask + min(at.row_at(0), last_row) * across, mask + min(at.row_at(2), last_row) * across};
#pragma unroll
    for (int i = Begin; i < End; ++i) {
      visit(i, load_if(column_of(i) < columns, rows[row_of(i)]));
      rows[row_of(i)] += (i % 2 ? 7 : 1) * along;
      asm volatile("" : "+l"(rows[row_of(i)]));  // or the compiler keeps every entry's offset, and spills
    }
  }

  // Sets a place's bits. They need no product, so this can run under the wgmmas.
  __device__ void find_bits(Place &at) const {
    if constexpr (same<Mask, u8>)
      read_mask<0, Columns / 2>(at, [&](int i, u32 entry) { at.shown.add(i, min(entry, 1u)); }), at.shown.settle();
    if constexpr (Job::drops) {
      Dropout dropout = job.dropout();
      int batch = at.extent.batch, origin = at.extent.first_key();
#pragma unroll
      for (int first = 0; first < Columns / 2; first += 8) {
        int column = at.column + 2 * first;
        if constexpr (Transposed) {
          at.kept.add(first, dropout.of_transposed_fragment(batch, at.head, column, at.row_at(0) - origin));
        } else {
          auto kept = dropout.of_fragment<!Job::ragged>(batch, {at.head, at.head}, {at.row_at(0), at.row_at(2)},
                                                        column - origin);
#pragma unroll
          for (int i = 0; i < 8; ++i) at.kept.add(first + i, kept.at[i]);
        }
      }
      at.kept.settle();
    }
  }

  // Turns the products from Begin up to End into scores, with -inf for those that are hidden. They are scaled only if
  // `prescaled`. `slopes` get the softcap's derivatives.
  template <int Begin, int End> __device__ void score(f32 *s, f32 *slopes, const Place &at) const {
    if constexpr (Job::capped) {
      f32 inverse = divide(1.0f, f32(job.softcap));
      cap_scores<End - Begin>(s + Begin, job.scale, job.softcap);
#pragma unroll
      for (int i = Begin; i < End; ++i) slopes[i] = fma(-s[i] * inverse, s[i] * inverse, 1.0f);
    } else if (prescaled) {
#pragma unroll
      for (int i = Begin; i < End; ++i) s[i] = product(s[i], f32(job.scale));
    }
    if constexpr (same<Mask, u8>) {
#pragma unroll
      for (int i = Begin; i < End; ++i) s[i] = select(at.shown(i), s[i], -infinity<f32>());
    } else if constexpr (!same<Mask, NoMask>) {
      read_mask<Begin, End>(at, [&](int i, u32 entry) { s[i] = Job::masked(s[i], bit_cast<Mask>(entry)); });
    }
    if (!at.edge) return;
    int begins[2];
    u32 counts[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int i = at.row_at(2 * row), begin = Transposed ? at.extent.first_query(i) : at.extent.visible.begin(i);
      counts[row] = max((Transposed ? at.extent.end_query(i) : at.extent.visible.end(i)) - begin, 0);
      begins[row] = begin - at.column_at(0);
    }
#pragma unroll
    for (int i = Begin; i < End; ++i)
      s[i] = select(u32(column_of(i) - begins[row_of(i)]) < counts[row_of(i)], s[i], -infinity<f32>());
  }

  // Whether a fragment's products need `shift` before they are exponentiated.
  __device__ bool is_special(const Place &at) const {
    return !same<Mask, NoMask> || Job::capped || prescaled || at.edge;
  }

  // As `score`, less any bases.
  template <int Begin, int End> __device__ void shift(f32 *s, f32 *slopes, const Place &at) const {
    score<Begin, End>(s, slopes, at);
    if (!has_bases) return;
    const f32 *bases = job.bases + job.statistics_at(at.extent.batch, at.head, 0);
#pragma unroll
    for (int first = Begin; first < End; first += 8) {
      int query = (Transposed ? at.column + 2 * first : at.row) + threadIdx.x % 16;
      u32 own = load_if((query >= at.extent.first) & (query < at.extent.end), bases + query);
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        s[i] -= __uint_as_float(__shfl_sync(
            ~0u, own, Transposed ? first_column() + column_of(i % 8) : threadIdx.x % 32 / 4 + 8 * row_of(i)));
        s[i] = select(s[i] > 0, 0.0f, s[i]);  // the base came from another kernel, which may have rounded otherwise
      }
    }
  }

  template <int Begin, int End, class Statistic> __device__ void probabilities(f32 *s, const Statistic &offset) const {
#pragma unroll
    for (int i = Begin; i < End; ++i) s[i] = approximate_exp2(fma(s[i], multiplier, -offset(i)));
  }

  // Turns dP into dS, and drops probabilities. Those that are kept still lack their gain.
  template <int Begin, int End, class Statistic>
  __device__ void gradients(f32 *p, f32 *dp, const f32 *slopes, const Place &at, const Statistic &delta) const {
#pragma unroll
    for (int i = Begin; i < End; ++i) {
      if constexpr (Job::drops) dp[i] = p[i] * fma(select(at.kept(i), dp[i], 0.0f), gain, -delta(i));
      else dp[i] = p[i] * (dp[i] - delta(i));
      if constexpr (Job::capped) dp[i] *= slopes[i];
      if constexpr (Job::drops) p[i] = select(at.kept(i), p[i], 0.0f);
    }
  }

  // All of those. With a softcap it goes 16 columns at a time, so that few slopes are held.
  template <int Begin, int End, class Statistic>
  __device__ void apply(f32 *s, f32 *dp, const Place &at, const Statistic &offset, const Statistic &delta) const {
    constexpr int end = Job::capped ? Begin + 8 : End;
    f32 slopes[end];
    if (is_special(at)) shift<Begin, end>(s, slopes, at);
    probabilities<Begin, end>(s, offset), gradients<Begin, end>(s, dp, slopes, at, delta);
    if constexpr (end < End) apply<end, End>(s, dp, at, offset, delta);
  }
};

// Stores a warp's accumulator fragment, times a factor, straight from the registers. So many rows and columns are in
// bounds, and the latter are even.
template <class T, int Count>
__device__ inline void store_fragment(const f32 (&acc)[Count], f32 factor, T *to, i64 pitch, int rows, int columns) {
  int row = threadIdx.x % 32 / 4;
  T *lines[] = {to + row * pitch + first_column(), to + (row + 8) * pitch + first_column()};
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    bool inside = (row + 8 * row_of(i) < rows) & (column_of(i) < columns - first_column());
    T *at = lines[row_of(i)] + column_of(i);
    if constexpr (is_half<T>)
      store_if(inside, reinterpret_cast<u32 *>(at), narrow_pair<T>(acc[i] * factor, acc[i + 1] * factor));
    else if (inside) store_aligned(at, Vec<f32, 2>{acc[i] * factor, acc[i + 1] * factor});
  }
}

}  // namespace gk
