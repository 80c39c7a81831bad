package fp8

import (
	"fmt"
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

const (
	maxSide   = 1 << 29 // of a product, since kernels count in 32 bits
	fewTokens = 64      // the most that go along the instruction's N, beside a weight of codes
)

// scaling is the Scaling of kernels/fp8/operands.cuh.
type scaling string

const (
	atEnd    scaling = "at_end"
	rowwise  scaling = "by_row"
	perBlock scaling = "by_block"
)

// side is an arranged operand of a kernel. For prepacked weights only its scales' shape has a meaning.
type side struct {
	operand
	rows int64
}

// scaling returns the side's, where so many aligned rows are multiplied at a time.
func (s side) scaling(together int64) scaling {
	switch strides := s.scales.Strides; {
	case s.scales.Shape[2] <= 1:
		return atEnd
	case strides[0] == 0 && (strides[1] == 0 || (s.shift > 0 && s.height == s.rows && blockSide%together == 0)):
		return perBlock
	}
	return rowwise
}

func (s side) scaleParams() *ops.Params {
	return new(ops.Params).Address("data", s.scales).Stride("matrix", s.scales, 0).Stride("row", s.scales, 1).Stride("column", s.scales, 2).
		Int("shift", s.shift).Divisor("rows", max(s.height, 1))
}

// job is an arranged product, whose codes are aligned, as a bᵀ.
type job struct {
	product
	a, b    side
	swapped bool // the weight is a
}

func (j job) packed() bool  { return j.layers[0].packed() }
func (j job) kTiles() int64 { return ops.CeilDiv(j.k(), blockSide) }

func (j job) transposed() job {
	j.a, j.b, j.swapped = j.b, j.a, !j.swapped
	return j
}

func (p product) planGPU(b *ops.Builder) error {
	for _, l := range p.layers {
		if !l.packed() {
			continue
		}
		if err := l.slabs.CheckAligned(); err != nil {
			return err
		}
	}
	a := &arranger{workspace: onGPU{b}, denseRows: true}
	j := p.arranged(a).job(b)
	if max(j.a.rows, j.b.rows, j.k()) > maxSide {
		return fault.New(fault.Value, "on a GPU, the rows, outputs and inputs must each be at most %d", maxSide)
	}
	var err error
	switch serves := b.GPU.Arch == 90 && j.k() > 0; {
	case b.Variant == mma || (b.Variant == ops.Default && !serves):
		err = j.planMma(b)
	case b.GPU.Arch != 90:
		err = b.Refuse("needs Hopper (sm_90), but this GPU is sm_%d", b.GPU.Arch)
	case !serves:
		err = b.Refuse("needs x to have columns")
	default:
		err = j.planWgmma(b)
	}
	a.finish()
	return err
}

func (p product) job(b *ops.Builder) job {
	aligned := func(o operand) side {
		if codes := o.codes; codes.Count() > 0 {
			o.codes = b.Aligned(p.name, codes.With(codes.Storage()))
			o.codes.Type = codes.Type
		}
		return side{o, o.codes.Shape[0]}
	}
	j := job{product: p, b: aligned(p.x), swapped: true}
	if !j.packed() {
		if j.a = aligned(p.layers[0].operand); j.b.rows > fewTokens || j.b.rows > j.a.rows {
			return j.transposed()
		}
		return j
	}
	for i, l := range p.layers {
		j.layers[i].slabs.Bytes = contiguous(b, l.slabs.Bytes)
		j.a.rows += ops.RoundUp(l.n, slabRows)
	}
	groups := blocks(p.k(), p.layers[0].slabs.Group)
	j.a.codes = j.b.codes
	j.a.codes.Type = tensor.Float8E4M3
	j.a.scales = j.b.scales.With(tensor.Dense(tensor.Float32, tensor.Shape{1, slabRows, groups}, []int{0, 2, 1}).BroadcastTo(tensor.Shape{1, slabRows, groups}))
	return j
}

// contiguous returns packed bytes whose slabs lie one after another: themselves, or else a copy.
func contiguous(b *ops.Builder, slabs ops.View) ops.View {
	if slabs.Count() == 0 || slabs.Shape[0] == 1 || slabs.Strides[0] == slabs.Shape[1] {
		return slabs
	}
	a := arranger{workspace: onGPU{b}}
	dense := a.temporary(slabs.Type, slabs.Shape)
	a.copy(dense, slabs)
	return dense
}

// paired reports whether a lane's two outputs are one aligned word in each array.
func (j job) paired() bool {
	inPairs := func(v ops.View) bool { return !v.Present() || ops.InVectors(v, 2) }
	return j.out.Type.Size() == 2 && (j.packed() || !j.swapped) && inPairs(j.out) && inPairs(j.residual) &&
		!slices.ContainsFunc(j.layers, func(l layer) bool { return l.n%2 != 0 || !inPairs(l.bias) })
}

func (j job) biased() bool {
	return slices.ContainsFunc(j.layers, func(l layer) bool { return l.bias.Present() })
}

// kernel completes a design's arguments with the job's. b's scales are applied to so many columns at a time.
func (j job) kernel(variant ops.Variant, design string, columns int64, config ops.Config) ops.Kernel {
	scalingA := j.a.scaling(1)
	if scalingA == perBlock {
		scalingA = rowwise
	}
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", j.name, variant, j.out.Type.Short()), Header: "fp8/" + string(variant) + ".cuh", Design: design,
		Config: config.With(ops.Config{
			"A": j.a.codes.Type, "B": j.b.codes.Type, "Out": j.out.Type, "ScalingA": scalingA, "ScalingB": j.b.scaling(columns),
			"WeightIsA": j.swapped, "Packed": j.packed(), "HalfKTile": j.packed() && ops.CeilDiv(j.k(), blockSide/2)%2 == 1,
			"Layers": len(j.layers), "Gated": j.gated, "Activation": matmul.ActivationFormula(j.activation, j.out.Type),
			"HasBias": j.biased(), "HasResidual": j.residual.Present(), "Paired": j.paired(),
		}),
	}
}

// tiles returns the order of tiles of a size, in bands of so many rows of a.
func (j job) tiles(b *ops.Builder, m, n int64) (ops.TileScheduler, error) {
	tiles := ops.NewTileScheduler(tensor.Shape{j.a.rows, j.b.rows}, m, n, b.Knob("group_m", max(2048/m, 1), 1, 1024))
	if tiles.Count() > ops.MaxCoordinate {
		return tiles, b.Refuse("needs %d tiles for this input, and has at most %d", tiles.Count(), ops.MaxCoordinate)
	}
	return tiles, nil
}

// params returns the ScaledJob of kernels/fp8/epilogue.cuh.
func (j job) params(tiles ops.TileScheduler) *ops.Params {
	operands := new(ops.Params).Int("m", j.a.rows).Int("n", j.b.rows).Int("k", j.k()).
		Struct("a_scales", j.a.scaleParams()).Struct("b_scales", j.b.scaleParams())
	layers, firstSlabs, slabs := matmul.Product{Out: j.out}, []int64{0}, j.layers[0].slabs
	for i, l := range j.layers {
		operands.Address("weights", l.slabs.Bytes.Or(j.out))
		layers.Layers = append(layers.Layers, matmul.Layer{Bias: l.bias, Outputs: l.n})
		firstSlabs = append(firstSlabs, firstSlabs[i]+ops.CeilDiv(l.n, slabRows))
	}
	var slabBytes int64
	if j.packed() {
		slabBytes = slabs.Bytes.Shape[1]
	}
	operands.Int("first_slab", firstSlabs[:len(j.layers)]...).Int("slab_stride", slabBytes).Int("code_bytes", slabs.CodeBytes)
	return new(ops.Params).Struct("operands", operands).Struct("layers", layers.Params()).Matrix("residual", j.residual.Or(j.out)).
		TileScheduler("scheduler", tiles)
}

func (j job) planMma(b *ops.Builder) error {
	warpsM, strips, columns := int64(2), int64(4), int64(32)
	if j.b.rows <= 32 || ops.CeilDiv(j.a.rows, 128)*ops.CeilDiv(j.b.rows, 64) < b.GPU.SMs {
		warpsM, strips, columns = 4, 1+ops.Bit(j.gated), 16<<ops.Bit(j.b.rows > 16)
	}
	warpsM, strips, columns = b.Knob("warps_m", warpsM, 2, 4), b.Knob("strips", strips, 1, 4), b.Knob("columns", columns, 16, 64)
	m, n := 16*strips*warpsM, columns*4/warpsM
	stages := b.Knob("stages", min(b.GPU.SharedPerBlock, 96<<10)/((m+n)*blockSide), 1, 16)
	if stages < 2 || stages*(m+n)*blockSide > b.GPU.SharedPerBlock || m%(slabRows<<ops.Bit(j.gated)) != 0 {
		return b.Refuse("has no kernel for this input with %d stages of %d by %d", stages, m, n)
	}
	tiles, err := j.tiles(b, m, n)
	g := ops.Grid(tiles.Count(), 1, 128)
	g.Shared = stages * (m + n) * blockSide
	b.Launch(j.kernel(mma, "ScaledMma", 1, ops.Config{"WarpsM": warpsM, "Strips": strips, "Columns": columns, "Stages": stages}),
		g, new(ops.Params).Matrix("a", j.a.codes).Matrix("b", j.b.codes).Struct("job", j.params(tiles)))
	return err
}
