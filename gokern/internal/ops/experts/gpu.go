package experts

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans a grouped product, and its kernels for any GPU.

const (
	slabRows    = 64 // of a weight
	stepColumns = 64
	lineBytes   = 128 // a step of a 16-bit row
)

// product is a launch of a GroupedJob, of kernels/experts/job.cuh.
type product struct {
	name string
	layer
	x, out ops.View
	order  ops.View // if present, the rows are pairs, and x has their tokens
	topK   int64
	gate   gate // if it has an activation, out has half of the layer's outputs

	repacked bool // the weight is a copy

	list    tileList                     // as an earlier product left it
	write   func(*ops.Builder, tileList) // adds the launches that write it
	counter int64                        // which of the list's it draws tiles from
}

func (g grouped) planGPU(b *ops.Builder, out ops.View) error {
	list := newTileList(b, g.x.Shape[0], g.experts)
	write := func(b *ops.Builder, list tileList) { list.fromOffsets(b, g.offsets, out) }
	if g.experts == 0 {
		write(b, list.of(maxSide, 1))
		return nil
	}
	return product{name: "grouped_linear", layer: g.layer, x: g.x, out: out, list: list, write: write}.plan(b)
}

// tensorCoreRefusal returns why a variant that uses the tensor cores cannot serve a type, if it cannot.
func tensorCoreRefusal(gpu *driver.Properties, variant ops.Variant, t tensor.DType) string {
	switch {
	case variant == wgmma && gpu.Arch != 90:
		return fmt.Sprintf("needs Hopper (sm_90), but this GPU is sm_%d", gpu.Arch)
	case gpu.Arch < 80:
		return fmt.Sprintf("needs sm_80 or later, but this GPU is sm_%d", gpu.Arch)
	case t.Size() != 2:
		return fmt.Sprintf("needs a 16-bit type, but x is %v", t)
	}
	return ""
}

const notStorable = "needs a multiple of 8 outputs, in rows that are dense and aligned to 16 bytes"

func (p product) refusal(gpu *driver.Properties, variant ops.Variant) string {
	switch why := tensorCoreRefusal(gpu, variant, p.x.Type); {
	case variant == tiled:
		return ""
	case why != "":
		return why
	case p.k == 0:
		return "needs at least one input"
	case variant == wgmma && p.wgmmaRefusal() != "":
		return p.wgmmaRefusal()
	case p.isQuantized():
		return p.stack().Refusal(gpu, p.x)
	}
	return ""
}

// choose returns the variant that was asked for, or else the fastest that serves.
func choose(b *ops.Builder, refusal func(*driver.Properties, ops.Variant) string) ops.Variant {
	for _, variant := range []ops.Variant{wgmma, mma} {
		if b.Variant == variant || (b.Variant == ops.Default && refusal(b.GPU, variant) == "") {
			return variant
		}
	}
	return tiled
}

func (p product) variant(b *ops.Builder) ops.Variant { return choose(b, p.refusal) }

func (p product) plan(b *ops.Builder) error {
	variant := p.variant(b)
	if why := p.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	if p.isQuantized() {
		if err := p.stack().CheckAligned(); err != nil {
			return err
		}
	}
	if variant == tiled {
		tiles := p.listTiles(b, slabRows, slabRows)
		b.Launch(p.kernel(tiled, "tiled", "GroupedTiled", slabRows, ops.Config{}), tiledGrid(tiles, p.x.Type, p.isQuantized()), p.params(slabRows))
		return nil
	}
	p.x = b.Aligned(p.name, p.x)
	if p.repacked = !p.isQuantized() && !p.isMNMajor() && !ops.TMAAligned(p.weight.View); p.repacked {
		p.weight.View = b.Aligned(p.name, p.weight.View)
	}
	switch {
	case variant == mma:
		return p.planMma(b)
	case p.isQuantized():
		return p.planQuantizedWgmma(b)
	}
	return p.planWgmma(b)
}

func (l layer) isMNMajor() bool {
	return !l.isQuantized() && !ops.TMAAligned(l.weight.View) && l.k > 1 && ops.TMAAligned(transposed(l.weight.View))
}

// listTiles has the list written, and returns the most tiles that there can be of so many rows and outputs.
func (p product) listTiles(b *ops.Builder, rows, outputs int64) int64 {
	p.write(b, p.list.of(rows, groupM(b, rows)))
	return p.list.most(rows) * ops.CeilDiv(p.out.Shape[1], outputs)
}

func (p product) kernel(variant ops.Variant, header, design string, tileRows int64, config ops.Config) ops.Kernel {
	name := fmt.Sprint(p.name, "_", variant)
	if p.isQuantized() {
		name, config = name+"_"+p.stack().Name(), config.With(p.stack().Config())
	}
	return ops.Kernel{
		Name: name + "_" + p.x.Type.Short(), Header: "experts/" + header + ".cuh", Design: design,
		Config: config.With(ops.Config{
			"Element": p.x.Type, "Quantized": p.isQuantized(), "Sorted": p.order.Present(), "TileRows": tileRows, "WeightGradient": false,
		}),
	}
}

// params returns the GroupedJob for tiles of so many outputs.
func (p product) params(outputs int64) *ops.Params {
	weights, n := new(ops.Params), p.out.Shape[1]
	if p.isQuantized() {
		weights = p.stack().Params()
	} else {
		weights.Matrix("first", p.weight.View).Stride("stride", p.weight.View, 0)
	}
	return new(ops.Params).Struct("weights", weights).
		Struct("tokens", new(ops.Params).Matrix("x", p.x).Address("order", p.order.Or(p.x)).Divisor("top_k", max(p.topK, 1))).
		Matrix("out", p.out).Matrix("bias", p.bias.Or(p.out)).Bool("biased", p.bias.Present()).Int("n", n).Int("k", p.k).
		Struct("tiles", new(ops.Params).Address("list", p.list.View).Divisor("columns", ops.CeilDiv(n, outputs)))
}

func tiledGrid(tiles int64, t tensor.DType, packed bool) driver.Geometry {
	g := ops.Grid(tiles, 1, 256)
	g.Shared = (64+32*ops.Bit(packed))*68*t.Compute().Size() + 256
	return g
}

// tokensFor returns the tokens of a tile that has them along the instruction's N. Most experts should need only one.
func (p product) tokensFor(most int64) int64 {
	return min(max(ops.PowerOfTwo(p.list.load()*3/2), 16), most)
}

// paired reports whether a quantised product can store two outputs at once.
func (p product) paired() bool { return p.isQuantized() && p.n%2 == 0 && ops.InVectors(p.out, 2) }

// mmaTiling is the shape of kernels/experts/mma.cuh.
type mmaTiling struct{ tokens, slabs, steps, stageBytes int64 }

func (t mmaTiling) denseBytes() int64 { return t.steps * (t.tokens + t.slabs*slabRows) * lineBytes }

// launch returns the geometry and the tiling's part of the Config, for sums of up to so many terms.
func (t mmaTiling) launch(b *ops.Builder, tiles, terms int64, element tensor.DType) (driver.Geometry, ops.Config, error) {
	room := b.GPU.SharedPerBlock - 1024
	if half := room/2 - 1024; half >= 2*t.stageBytes { // a second block's four warps hide more than another stage does
		room = half
	}
	stages := b.Knob("stages", min(room/t.stageBytes, 4), 1, 8)
	g := ops.Grid(tiles, 1, 128)
	if g.Shared = stages*t.stageBytes + 1024; stages < 2 || g.Shared > b.GPU.SharedPerBlock {
		return g, nil, b.Refuse("needs 2 or more stages that fit shared memory, but has %d", stages)
	}
	return g, ops.Config{
		"Slabs": t.slabs, "Steps": t.steps, "Stages": stages, "PromotionInterval": b.PromotionInterval(terms, t.steps*stepColumns, ops.MaxChain(element)),
	}, nil
}

func (p product) planMma(b *ops.Builder) error {
	t := mmaTiling{tokens: b.Knob("tokens", p.tokensFor(128>>ops.Bit(p.isQuantized())), 16, 128)}
	t.slabs, t.steps = b.Knob("slabs", 1+ops.Bit(t.tokens > 32), 1, 2), 1+ops.Bit(t.tokens <= 32 || p.isQuantized())
	var group int64
	if t.stageBytes = t.denseBytes(); p.isQuantized() {
		t.stageBytes, group = p.stack().Stage(t.slabs, t.tokens, t.steps)
	}
	g, config, err := t.launch(b, p.listTiles(b, t.tokens, t.slabs*slabRows), p.k, p.x.Type)
	if err == nil {
		config.With(ops.Config{"KMajor": !p.isMNMajor(), "GroupSize": group, "Paired": p.paired()})
		b.Launch(p.kernel(mma, "mma", "GroupedMma", t.tokens, config), g, p.params(t.slabs*slabRows))
	}
	return err
}
