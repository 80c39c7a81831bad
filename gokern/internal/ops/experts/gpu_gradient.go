package experts

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// This file plans the weights' gradient.

const gradientName = "grouped_weight_gradient"

func (g gradient) refusal(gpu *driver.Properties, variant ops.Variant) string {
	why := tensorCoreRefusal(gpu, variant, g.x.Type)
	if why == "" && variant == wgmma && !ops.TMAStorable(g.out) {
		return notStorable
	}
	return why
}

// job returns a WeightGradientJob for tiles of a size, and their number.
func (g gradient) job(rows, columns int64) (*ops.Params, int64) {
	tiles := ops.NewTileScheduler(g.out.Shape, rows, columns, 2048/rows)
	return new(ops.Params).Matrix("grad", g.grad).Matrix("x", g.x).Matrix("out", g.out).Stride("stride", g.out, 0).
		Int("n", g.out.Shape[1]).Int("k", g.out.Shape[2]).Struct("offsets", offsetsParams(g.offsets, g.x.Shape[0])).
		TileScheduler("tiles", tiles), tiles.Count()
}

func (g gradient) kernel(variant ops.Variant, header, design string, tileRows int64, config ops.Config) ops.Kernel {
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", gradientName, variant, g.x.Type.Short()), Header: "experts/" + header + ".cuh", Design: design,
		Config: config.With(ops.Config{"Element": g.x.Type, "Key": g.offsets.Type, "Quantized": false, "TileRows": tileRows, "WeightGradient": true}),
	}
}

func (g gradient) planGPU(b *ops.Builder) error {
	variant := choose(b, g.refusal)
	if variant == tiled {
		job, tiles := g.job(slabRows, slabRows)
		b.Launch(g.kernel(tiled, "tiled", "GroupedTiled", slabRows, ops.Config{}), tiledGrid(tiles, g.x.Type, false), job)
		return nil
	}
	if why := g.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	if g.grad, g.x = b.Aligned(gradientName, g.grad), b.Aligned(gradientName, g.x); variant == wgmma {
		return g.planWgmma(b)
	}
	t := mmaTiling{tokens: 128, slabs: 1 + ops.Bit(g.out.Shape[2] > slabRows), steps: 1}
	t.stageBytes = t.denseBytes()
	job, tiles := g.job(t.tokens, t.slabs*slabRows)
	grid, config, err := t.launch(b, tiles, g.x.Shape[0], g.x.Type)
	if err == nil {
		b.Launch(g.kernel(mma, "mma", "GroupedMma", t.tokens, config.With(ops.Config{"KMajor": false, "GroupSize": 0, "Paired": false})), grid, job)
	}
	return err
}

func (g gradient) planWgmma(b *ops.Builder) error {
	t := mainloop{warpgroups: 2, n: 256, cluster: 1}
	if _, tiles := g.job(128, t.n); tiles < 2*b.GPU.SMs {
		t.n = 128
	}
	t.n = b.Knob("tile_n", t.n, 128, 256)
	job, tiles := g.job(128, t.n)
	grid, config, err := t.launch(b, tiles, 256+[]int64{32, 128}[t.n/256], g.x.Shape[0], g.x)
	if err != nil {
		return err
	}
	maps := func(v ops.View) *ops.Params {
		whole := ops.TensorMapOf(v, stepColumns, stepColumns)
		whole.Promote256 = v.Strides[0]%256 == 0
		return new(ops.Params).TensorMap("whole", whole).TensorMap("edge", ops.TensorMapOf(v, 0, 0))
	}
	b.Launch(g.kernel(wgmma, "gradient_wgmma", "WeightGradientWgmma", 128, config), grid,
		new(ops.Params).Struct("grad", maps(g.grad)).Struct("x", maps(g.x)).TensorMap("out", ops.TensorMapOf(g.out, chunk, 16)).Struct("job", job))
	return nil
}
