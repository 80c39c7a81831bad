package matmul

import (
	"cmp"
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans parallel split-K, for a result too small to fill the GPU. The splits are one more batch axis of an ordinary
// product, whose unrounded partial sums go to scratch for kernels/matmul/split_k.cuh to add.

// splitGrain divides the length of each split but the last, so that all are aligned alike.
const splitGrain = 64

const maxSplitK = 1024

// chooseSplitK returns into how many splits k is worth cutting.
func (j job) chooseSplitK(gpu *driver.Properties, variant ops.Variant) int64 {
	// The least k at which another launch pays, and the shortest split that keeps a block busy.
	blocks, minK, minSplit := j.scheduler(64, 64, 1).Count(), int64(1024), int64(128)
	switch variant {
	case naive, tiled:
		blocks, minK, minSplit = j.scheduler(16, 16, 1).Count(), 1<<16, 1024
	case fewRows:
		few := j.withFewRows()
		groups, width, kVector, _ := few.fewRowsTiling()
		blocks, minSplit = few.scheduler(maxFewRows, groups*width, 1).Count(), 8*kVector*fewRowsThreads/groups
		minK = 8 * minSplit
	case small:
		p := j.patches()
		if blocks = ops.CeilDiv(p.count, p.perBlock); p.slices == 1 || j.k() < 64*p.slices {
			return 1
		}
		return max(min(4*gpu.SMs/blocks, j.k()/(16*p.slices), maxSplitK), 1)
	case mma:
		minK, minSplit = 4096, 512
	case wgmma:
		if blocks*gpu.Cluster > gpu.SMs/2 { // a cluster's own split is enough, but for a long sum in a few large tiles
			if large := j.scheduler(128, 128, 1).Count(); large*gpu.Cluster <= gpu.SMs/2 && j.k() >= 1<<15 && !j.tf32x3 {
				return gpu.SMs / large / 2
			}
			return 1
		}
		minK, minSplit = 1<<15, 1024
	}
	if j.k() < minK || blocks > gpu.SMs/2 {
		return 1
	}
	return min(2*gpu.SMs/blocks, j.k()/minSplit)
}

// takesRaggedK reports whether a variant's kernel can have a shorter last split in the same launch as the others.
func takesRaggedK(variant ops.Variant) bool {
	return variant == registerTiled || variant == mma || variant == small || variant == fewRows
}

// splitLength returns the length of each of at most so many splits. Where what is left over takes a launch of its own, the GPU
// waits for that while nearly idle, so somewhat longer splits are better if they leave little or nothing.
func splitLength(variant ops.Variant, k, splits int64) int64 {
	const launch = 2 * splitGrain // as terms that would take as long
	cost := func(length int64) int64 { return length + k%length + launch*ops.Bit(k%length > 0) }
	best := ops.RoundUp(ops.CeilDiv(k, splits), splitGrain)
	for count := splits; count >= max(splits/2, 2) && !takesRaggedK(variant); count-- {
		for _, length := range []int64{k / count / splitGrain * splitGrain, ops.RoundUp(ops.CeilDiv(k, count), splitGrain)} {
			if length > 0 && k/length <= splits && cost(length) < cost(best) {
				best = length
			}
		}
	}
	return best
}

// planSplitK plans the product with at most so many splits.
func (j job) planSplitK(b *ops.Builder, variant ops.Variant, splits int64) error {
	if j.out.Count() > ops.MaxCoordinate {
		return b.Refuse("cannot split k for so large a result")
	}
	length := splitLength(variant, j.k(), splits)
	whole, rest := j.k()/length, j.k()%length
	partials := b.Scratch(tensor.Dense(j.a.Type.Compute(), slices.Concat(tensor.Shape{whole + min(rest, 1)}, j.out.Shape), nil))
	first := j.splitsFrom(partials, 0, whole, length)
	if takesRaggedK(variant) {
		first = j.splitsFrom(partials, 0, partials.Shape[0], length)
		first.lastK, rest = cmp.Or(rest, length), 0
	}
	if err := first.planWhole(b, variant); err != nil {
		return err
	}
	if rest > 0 {
		last := j.splitsFrom(partials.Moved(whole*partials.Strides[0]), whole*length, 1, rest)
		if err := last.planWhole(b, variant); err != nil {
			return err
		}
	}
	j.a = partials.With(tensor.Dense(j.a.Type, j.out.Shape, nil))
	j.b = j.a
	flat := j.out.Count() >= 1024*partials.Shape[0]
	b.Launch(j.kernel("split_k", "MatmulSplitK", 1, ops.Config{"Flat": flat}), ops.Grid(j.out.Count(), 32<<(3*ops.Bit(flat)), 256),
		new(ops.Params).Struct("job", j.params()).Address("partials", partials).Int("splits", partials.Shape[0]).Int("results", j.out.Count()).
			Divisor("columns", j.n()).Divisor("rows", j.m()))
	return nil
}

// lastSplit returns the LastSplit of kernels/matmul/job.cuh. The splits are the outermost of the batch's loops.
func (j job) lastSplit() *ops.Params {
	first := batch(j.out).Count()
	if j.lastK > 0 {
		first -= first / j.out.Shape[0]
	}
	return new(ops.Params).Int("first", first).Int("k", j.lastK)
}

// splitsFrom returns the job that writes the partial sums of so many splits, from k = first on, to the start of partials.
func (j job) splitsFrom(partials ops.View, first, count, length int64) job {
	cut := func(v ops.View) ops.View {
		step := columnStride(v)
		v = v.Moved(first * step).WithAxis(0)
		v.Shape[0], v.Strides[0], v.Shape[v.Rank()-1] = count, length*step, length
		return v
	}
	partials.Shape = slices.Concat(tensor.Shape{count}, j.out.Shape)
	none := ops.View{Layout: tensor.Layout{}.BroadcastTo(partials.Shape)}
	return job{name: j.name, out: partials, a: cut(j.a), b: cut(j.b), bias: none, residual: none, tf32: j.tf32, tf32x3: j.tf32x3, blocking: j.blocking}
}
