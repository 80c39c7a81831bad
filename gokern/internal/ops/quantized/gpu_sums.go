package quantized

import (
	"cmp"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans kernels/quantized/sums.cuh.

const mostSplits = 64

// chooseSplitK returns into how many splits to cut k, for so many blocks that take stages of so many steps. stepNs is how
// long a step keeps an SM busy.
func (j job) chooseSplitK(b *ops.Builder, blocks, steps int64, stepNs float64) int64 {
	const secondLaunchNs = 2000
	stages := ops.CeilDiv(j.w.k, steps*stepColumns)
	bytesPerNs := 0.85e-9 * float64(cmp.Or(b.GPU.Bandwidth, 15e9*b.GPU.SMs)) // the simulator has none
	nanoseconds := func(splits int64) float64 {
		// A block that is alone on its SM hides less latency.
		compute := (float64(ops.CeilDiv(blocks*splits, b.GPU.SMs)) + 0.5) * float64(ops.CeilDiv(stages, splits)*steps) * stepNs
		sums := secondLaunchNs + 8*float64(splits*j.out.Count())/bytesPerNs
		return max(compute, float64(j.w.slabs()*j.w.slabBytes())/bytesPerNs) + sums*float64(ops.Bit(splits > 1))
	}
	best, most := int64(1), min(stages, mostSplits)
	for splits := int64(2); splits <= most && blocks < 4*b.GPU.SMs; splits++ {
		if nanoseconds(splits) < nanoseconds(best) {
			best = splits
		}
	}
	return b.Knob("split_k", best, 1, most)
}

// throughSums plans a product whose k has so many splits. If it is wanted or needed, that product leaves only its sums, and
// a second launch finishes them.
func (j job) throughSums(b *ops.Builder, splits int64, wanted bool, plan func(job) error) error {
	if splits == 1 && !wanted {
		return plan(j)
	}
	padded := slices.Concat(tensor.Shape{splits}, j.out.Shape)
	padded[len(padded)-1] = ops.RoundUp(j.w.n, 2)
	all := b.Scratch(tensor.Dense(j.x.Type.Compute(), padded, nil))
	sums, splitStride := all.With(tensor.Layout{Type: all.Type, Shape: j.out.Shape, Strides: all.Strides[1:]}), all.Strides[0]/all.Type.Size()
	if err := plan(job{w: j.w, x: j.x, out: sums, splitStride: splitStride, result: j.out.Type}); err != nil {
		return err
	}
	j.x = sums
	scales, tiles := j.orOut(j.xScales), j.tiles(16, 1)
	kernel := j.kernel("sums", "QuantizedSums", ops.Config{"XScale": scales.Type})
	kernel.Name = "quantized_linear_sums_" + j.out.Type.Short()
	b.Launch(kernel, ops.Grid(tiles.Count(), 1, 256),
		new(ops.Params).Struct("job", j.params(tiles)).Int("splits", splits).Int("split_stride", splitStride).
			Matrix("x_scales", scales).Bool("scaled", present(j.xScales)).Divisor("x_rows", max(j.xRows, 1)))
	return nil
}

// leavesSums reports whether the job is the first of those two launches.
func (j job) leavesSums() bool { return j.splitStride > 0 }

// needsSums reports whether the tensor cores' epilogue cannot finish the job.
func (j job) needsSums() bool { return present(j.xScales) || j.out.Type != j.x.Type }
