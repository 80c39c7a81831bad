package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Fusion is another family's epilogue for a linear layer of 16 bits on Hopper. Its design inherits MatmulTiles of
// kernels/matmul/wgmma.cuh. Its tiles are whole chunks of columns, which it may store by TMA, and neither swapped nor split.
type Fusion struct {
	Name            string
	X, Weight, Bias ops.View // the first two are matrices that are [ops.TMAAligned], or the weight's transpose is
	Out             ops.View // if present, it is [ops.TMAStorable], and may have more columns than there are outputs
	Header, Design  string
	Long            bool // the epilogue must overlap another tile's mainloop. It gets the warps' staging buffers, and stores by itself.

	// Complete adds the design's own arguments, and its parameters after MatmulWgmma's, given the columns of a tile.
	Complete func(config ops.Config, params *ops.Params, tileN int64)
}

// Plan adds the launch.
func (f Fusion) Plan(b *ops.Builder) error {
	out := f.X.With(tensor.Dense(f.X.Type, tensor.Shape{rows(f.X), ops.RoundUp(rows(f.Weight), chunk)}, nil)) // only its layout counts
	out.Shape[1] = rows(f.Weight)
	j := newJob(f.Name, call{a: f.X.AsArg(), b: f.Weight.AsArg(), bias: f.Bias.AsArg(), transposed: true}, out, false)
	j.fusion = &f
	return j.planWgmma(b)
}

// fusedTiling is the best for large products.
func (j job) fusedTiling(gpu *driver.Properties) tiling {
	gathersBias := present(j.bias) && !j.hasVectorEpilogue(2) // which takes more registers
	return tiling{
		m: 128, n: 256 - chunk*ops.Bit(gathersBias || j.fusion.Long), warpgroups: 2, pingpong: j.fusion.Long,
		clusterM: 1 + ops.Bit(j.m() > 128 && gpu.Cluster > 1), clusterN: 1, clusterK: 1, blocksPerSM: 1, pdl: true,
	}
}

// fusedWgmma returns the kernel, given its mainloop's arguments.
func (j job) fusedWgmma(t tiling, scheduler ops.TileScheduler, config ops.Config) (ops.Kernel, *ops.Params) {
	kernel, params := j.plainWgmma(t, scheduler, config)
	kernel.Header, kernel.Design = j.fusion.Header, j.fusion.Design
	j.fusion.Complete(kernel.Config, params, t.n)
	return kernel, params
}
