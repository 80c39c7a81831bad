package matmul

import "gokern/gokern/internal/ops"

// widenedBlockings are the tiles of kernels/matmul/widened.cuh.
var widenedBlockings = []blocking{
	{registerTiling{m: 64, n: 128}, 4, 2, 0, 225},
	{registerTiling{m: 128, n: 64}, 4, 2, 0, 220},
	{registerTiling{m: 64, n: 64}, 4, 3, 0, 200},
	{registerTiling{m: 64, n: 32}, 4, 4, 0, 150},
}

// planWidened plans it for a float32 convolution.
func (j job) planWidened(b *ops.Builder) error {
	t, _, _ := j.fastestBlocking(b.GPU, mma, widenedBlockings)
	tileM, tileN, stages := b.Knob("tile_m", t.m, 32, 128), b.Knob("tile_n", t.n, 32, 128), b.Knob("stages", 3, 1, 8)
	warpsM, shared := 2<<ops.Bit(tileM*tileN > 64*128), stages*(tileM+tileN)*swizzleBytes
	if tileM == 96 || tileN == 96 || stages < 2 || shared > b.GPU.SharedPerBlock {
		return b.Refuse("needs a tile with sides of 32, 64 or 128, and 2 or more stages that fit shared memory")
	}
	j.launchTiles(b, j.kernel("widened", "MatmulWidened", 2, ops.Config{
		"TileM": tileM, "TileN": tileN, "WarpsM": warpsM, "Stages": stages, "BlocksPerSM": b.Knob("blocks_per_sm", t.resident*2/int64(warpsM), 1, 8),
		"KMajorA": true, "KMajorB": true, "Gathered": false, "Tf32x3": false, "Ragged": false, "PromotionInterval": 0,
	}), j.scheduler(tileM, tileN, 8), 64*int64(warpsM), shared)
	return nil
}
