package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans float32 from three TF32 products, and kernels/matmul/tf32x3.cuh.

const splitTileK = swizzleBytes / 4

// fastestSplit returns the variant for a product of more than a few rows that may be split.
func (j job) fastestSplit(gpu *driver.Properties) ops.Variant {
	few, many := min(j.m(), j.n()), max(j.m(), j.n())
	switch {
	case !ops.IsDataCentre(gpu) || j.k() < splitTileK || (few < 128 && !j.aligned()): // the last would wait for a copy
		return registerTiled
	case j.refusal(gpu, wgmma) == "" && few > 32 && many >= 512: // so many rows repay the splitting of b
		return wgmma
	}
	return mma
}

// withSmallerB returns the job or its transpose, so that splitting b is cheap beside the product.
func (j job) withSmallerB() job {
	if j.m() < min(j.n(), 4096) {
		return j.transposed()
	}
	return j
}

// splitOperand returns b's parts, in scratch. A batch that repeats a matrix holds it once.
func (j job) splitOperand(b *ops.Builder) ops.View {
	from := j.b.With(j.b.Clone())
	for axis := range from.Rank() - 2 {
		if from.Strides[axis] == 0 {
			from.Shape[axis] = 1
		}
	}
	ofParts := func(v ops.View) tensor.Shape { return append(batch(v), j.n(), 2*ops.RoundUp(j.k(), splitTileK)) }
	to := b.Scratch(tensor.Dense(tensor.Float32, ofParts(from), nil))
	loops, scheduler := ops.NewLoops(-1, ops.BatchOf(to), ops.BatchOf(from)), ops.NewTileScheduler(from.Shape, splitTileK, splitTileK, 16)
	b.Launch(ops.Kernel{
		Name: j.name + "_split_f32", Header: "matmul/tf32x3.cuh", Design: "MatmulSplitOperand", Config: ops.Config{"BatchRank": loops.KernelRank()},
	}, ops.Grid(scheduler.Count(), 1, 256), new(ops.Params).Matrix("to", to).Matrix("from", from).Int("n", j.n()).Int("k", j.k()).
		Int("k_major", ops.Bit(packedMajor(from) == kMajor)).Walk("batch", loops).TileScheduler("scheduler", scheduler))
	return to.With(to.BroadcastTo(ofParts(j.b)))
}

// mapOffsets returns the batch's loops over a and b, with each stride counted along its tensor map's third axis.
func (j job) mapOffsets() ops.Loops {
	offsets := j.batchLoops().Of(1, 2)
	for i, v := range []ops.View{j.a, j.b} {
		unit, _ := ops.BatchAxisOf(v)
		for axis, stride := range offsets.Strides[i] {
			offsets.Strides[i][axis] = stride / unit * j.size()
		}
	}
	return offsets
}

// planTF32x3 needs an a that TMA can read.
func (j job) planTF32x3(b *ops.Builder) error {
	const tileM, threads = 128, 384
	tileN := b.Knob("tile_n", j.blocking.n, 32, 128)
	rowsPair := j.im2col == nil && b.GPU.Cluster > 1 && ops.CeilDiv(j.m(), tileM)%2 == 0
	cluster := b.Knob("cluster_m", 1+ops.Bit(rowsPair), 1, 2)
	stageBytes := (tileM+2*tileN)*swizzleBytes + 16
	stages := b.Knob("stages", (b.GPU.SharedPerBlock-1024)/stageBytes, 1, 16)
	scheduler := j.scheduler(tileM*cluster, tileN, b.Knob("group_m", 16/cluster, 1, 1024))
	switch {
	case stages < 2 || stages*stageBytes+1024 > b.GPU.SharedPerBlock || (cluster > 1 && (j.im2col != nil || b.GPU.Cluster == 1)):
		return b.Refuse("has no kernel for this input with %d stages and clusters of %d", stages, cluster)
	case scheduler.Count() > ops.MaxCoordinate:
		return b.Refuse("needs %d tiles for this input, and has at most %d", scheduler.Count(), ops.MaxCoordinate)
	}

	j.b = j.splitOperand(b)
	p := new(ops.Params)
	if j.im2col != nil {
		gathered := j.im2col.tensorMap(tileM)
		gathered.Images = ops.Unrounded(gathered.Images)
		p.Struct("a", new(ops.Params).Im2colMap("whole", gathered).TensorMap("edge", ops.TensorMapOf(j.b, 0, 0)))
	} else {
		p.Struct("a", operandMaps(ops.Unrounded(j.a), tileM, 1))
	}
	p.Struct("b", operandMaps(ops.Unrounded(j.b), tileN, cluster)).Struct("job", j.params()).TileScheduler("scheduler", scheduler).
		Walk("map_offsets", j.mapOffsets())

	g := ops.Grid(min(scheduler.Count(), ops.MaxActiveClusters(b.GPU, cluster))*cluster, 1, threads)
	g.Shared, g.Cluster = stages*stageBytes+1024, cluster*ops.Bit(cluster > 1)
	b.Launch(j.kernel("tf32x3", "MatmulTf32x3", 2, ops.Config{
		"TileN": tileN, "KMajorA": j.im2col != nil || majorOf(j.a) == kMajor, "Stages": stages, "ClusterM": cluster,
		"Pingpong": b.Switch("pingpong", true), "PromotionInterval": b.PromotionInterval(j.k(), splitTileK, j.blocking.chain),
	}), g, p)
	return nil
}
