package matmul

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans kernels/matmul/mma.cuh.

// mmaTile is the side of its tile, for 16-bit types and TF32.
type mmaTile int64

func (t mmaTile) Knobs() map[string]int64 { return map[string]int64{"tile": int64(t)} }

// mmaCosts has the speed of the smaller tile on a full GPU, if that of 128 by 128 is 1.
type mmaCosts struct{ Speed64x64 float64 }

func (j job) chooseMmaTile(gpu *driver.Properties) (mmaTile, *ops.Ranking) {
	if j.im2col != nil && gpu.Arch >= 100 {
		return 64, nil // the larger would spill
	}
	return ops.Choose(gpu, mmaCostsByArch, ops.RelativeSpeed, slices.Values([]mmaTile{128, 64}), func(c *mmaCosts, t mmaTile) float64 {
		if t == 64 {
			return c.Speed64x64 * j.waveEfficiency(gpu, 64, 64)
		}
		return j.waveEfficiency(gpu, 128, 128)
	})
}

func (j job) exactFloat32() bool { return j.a.Type == tensor.Float32 && !j.tf32 && !j.tf32x3 }

// inFloat64 reports whether the kernel would multiply float64. It then gathers unaligned operands itself.
func (j job) inFloat64() bool { return j.a.Type == tensor.Float64 || j.exactFloat32() }

func inWholeVectors(v ops.View) bool {
	if packedMajor(v) == mnMajor {
		v = transpose(v)
	}
	return columns(v)*v.Type.Size()%ops.Alignment == 0
}

func (j job) planMma(b *ops.Builder) error {
	var tileM, tileN int64
	var ranking *ops.Ranking
	chain, blocksPerSM := ops.MaxChain(j.a.Type), int64(0)
	if j.blocking != nil {
		tileM, tileN, chain = b.Knob("tile_m", j.blocking.m, 32, 128), b.Knob("tile_n", j.blocking.n, 32, 128), j.blocking.chain
		if j.inFloat64() {
			blocksPerSM = b.Knob("blocks_per_sm", j.blocking.resident, 1, 8)
		}
	} else {
		var tile mmaTile
		tile, ranking = j.chooseMmaTile(b.GPU)
		tileM = b.Knob("tile", int64(tile), 64, 128)
		tileN = tileM
	}
	// Accumulators of float64, and the parts of 3xTF32, leave a warp room for no more than 32 by 64.
	warpsM := 2 << ops.Bit(j.blocking != nil && tileM == 128)
	stageBytes := (tileM + tileN) * swizzleBytes
	stages := b.Knob("stages", 3-ops.Bit(b.GPU.Arch < 80), 1, 8) // without cp.async, more would hide nothing
	if tileM == 96 || tileN == 96 || stages < 2 || stages*stageBytes > b.GPU.SharedPerBlock {
		return b.Refuse("needs a tile with sides of 32, 64 or 128, and 2 or more stages that fit shared memory")
	}
	kernel := j.kernel(mma, "MatmulMma", 2, ops.Config{
		"TileM": tileM, "TileN": tileN, "WarpsM": warpsM, "Stages": stages, "Tf32x3": j.tf32x3, "Ragged": j.lastK > 0,
		"KMajorA": packedMajor(j.a) == kMajor, "KMajorB": packedMajor(j.b) == kMajor,
		"Gathered":     j.inFloat64() && j.im2col == nil && !j.aligned(),
		"WholeVectors": j.blocking != nil && inWholeVectors(j.a) && inWholeVectors(j.b) && j.lastK*j.size()%ops.Alignment == 0,
		"Widened":      j.exactFloat32(), "BlocksPerSM": blocksPerSM,
		"PromotionInterval": b.PromotionInterval(j.k(), swizzleBytes/j.size(), chain),
	})
	kernel.Ranking, kernel.NoPDL = ranking, j.blocking != nil && j.hasLongTiles(tileM, tileN)
	j.launchTiles(b, kernel, j.scheduler(tileM, tileN, 8), 64*int64(warpsM), stages*stageBytes)
	return nil
}
