package fp8

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

const storedColumns = 64 // of b, that leave through shared memory at a time

// storesByTMA reports whether kernels/fp8/tile_store.cuh can store the result. Its boxes would spill into a following layer.
func (j job) storesByTMA(t tiling) bool {
	ragged := !j.gated && slices.ContainsFunc(j.layers[:len(j.layers)-1], func(l layer) bool { return l.n%slabRows != 0 })
	return j.out.Type.Size() == 2 && ops.TMAStorable(j.out) && (j.packed() || !j.swapped) && !ragged &&
		t.clusterK == 1 && t.n%16 == 0 && t.n > skinnyRows
}

// depths are the numbers of buffers in the kernel's Shared.
type depths struct{ stages, epilogue int64 }

func (j job) scaleStages(t tiling, d depths) int64 {
	if j.a.scaling(1) == atEnd && j.b.scaling(1) == atEnd && j.kTiles()/t.clusterK >= d.stages {
		return 1
	}
	return d.stages
}

// sharedBytes returns the size of Shared, and room to align it.
func (j job) sharedBytes(t tiling, d depths) int64 {
	rows, epilogueStage := t.m()+t.n, t.m()>>ops.Bit(j.gated)*storedColumns*2
	return d.stages*(rows*blockSide+16) + j.scaleStages(t, d)*rows*4 + max(d.epilogue*epilogueStage, 16) + 8 + 1024
}

// chooseDepths gives the epilogue up to a whole tile, as long as the mainloop keeps four stages, and the mainloop the rest.
func (j job) chooseDepths(t tiling, room int64) depths {
	d := depths{4, ops.CeilDiv(t.n, storedColumns) * ops.Bit(j.storesByTMA(t))}
	for d.epilogue > 1 && j.sharedBytes(t, d) > room {
		d.epilogue--
	}
	for d.stages = 12; d.stages > 2 && j.sharedBytes(t, d) > room; {
		d.stages--
	}
	return d
}

// operandMaps returns the OperandMaps for boxes of so many rows.
func operandMaps(v ops.View, rows int64) *ops.Params {
	whole, edge := ops.TensorMapOf(v, blockSide, rows*ops.Bit(v.Shape[0] >= rows)), ops.TensorMapOf(v, blockSide, v.Shape[0]%max(rows, 1))
	whole.Promote256 = v.Strides[0]%(2*blockSide) == 0
	edge.Promote256 = whole.Promote256
	return new(ops.Params).TensorMap("whole", whole).TensorMap("edge", edge)
}

const longProduct = 1 << 28 // multiply-adds of an SM, beside which a small launch is little

// withAdjacentScales copies scales that differ by row and by k-tile, so that those of a k-tile lie together. Gathering them takes
// a tenth of the bandwidth of shared memory from the tensor cores.
func (s side) withAdjacentScales(b *ops.Builder) side {
	if from := s.scales; s.scaling(1) == rowwise && from.Shape[1] > 1 && from.Strides[1] > from.Type.Size() {
		s.scales = b.Scratch(tensor.Dense(from.Type, from.Shape, []int{0, 2, 1}))
		elementwise.Copy(b, s.scales, from)
		s.scales.Layout = s.scales.BroadcastTo(from.Shape) // which zeroes the strides of axes that share one
	}
	return s
}

func (j job) planWgmma(b *ops.Builder) error {
	if swapped := b.Switch("swap_ab", j.swapped); swapped != j.swapped {
		if j.packed() {
			return b.Refuse("needs swap_ab to be on for a QuantizedWeight")
		}
		j = j.transposed()
	}
	if b.Switch("transpose_scales", j.a.rows*j.b.rows/b.GPU.SMs >= longProduct/j.k()) {
		j.b = j.b.withAdjacentScales(b)
		if !j.packed() {
			j.a = j.a.withAdjacentScales(b)
		}
	}
	t := j.chooseTiling(b.GPU)
	t.warpgroups, t.n = b.Knob("warpgroups", t.warpgroups, 1, 2), b.Knob("tile_n", t.n, 8, 256)
	t.chunks, t.clusterK = b.Knob("chunks", ops.CeilDiv(t.n, widestChunk), 1, 4), b.Knob("cluster_k", t.clusterK, 1, 8)
	t.clusterM, t.blocksPerSM = b.Knob("cluster_m", max(t.clusterM*ops.Bit(t.clusterK == 1), 1), 1, 2), b.Knob("blocks_per_sm", t.blocksPerSM, 1, 4)
	if !j.fits(b.GPU, t) {
		return b.Refuse("has no kernel for this input with the tiling %+v", t)
	}
	room := (b.GPU.SharedPerBlock+1024)/t.blocksPerSM - 1024 // the driver reserves 1 KiB for each block
	d := j.chooseDepths(t, room)
	if d.stages = b.Knob("stages", d.stages, 1, 32); d.epilogue > 0 {
		d.epilogue = b.Knob("epilogue_stages", d.epilogue, 1, 4)
	}
	if d.stages < 2 || j.sharedBytes(t, d) > room || (t.clusterK > 1 && ops.SplitKBytes(t.warpgroups, t.n, t.clusterK) > d.stages*(t.m()+t.n)*blockSide) {
		return b.Refuse("cannot fit %+v with the tiling %+v", d, t)
	}
	tiles, err := j.tiles(b, t.m()*t.clusterM, t.n)
	clusters := tiles.Count()
	if t.clusterK == 1 { // the kernel is then persistent
		clusters = min(clusters, ops.MaxActiveClusters(b.GPU, t.clusterM)*t.blocksPerSM)
	}
	g := ops.Grid(clusters*t.cluster(), 1, t.threads())
	// Under PDL, the next kernel's blocks must not crowd onto the SMs that are idle.
	g.Shared, g.Cluster = max(j.sharedBytes(t, d), b.GPU.SharedForAtMost(t.blocksPerSM)), t.cluster()*ops.Bit(t.cluster() > 1)

	kernel := j.kernel(wgmma, "ScaledWgmma", t.blockColumns(), ops.Config{
		"BlockColumns": t.blockColumns(), "TakesTurns": t.warpgroups == 2 && b.Switch("take_turns", t.movesRegisters() && (j.packed() || t.chunks == 1)),
		"ReadOnce":   b.Switch("evict_first", j.swapped && j.b.rows <= t.n),
		"Warpgroups": t.warpgroups, "Chunks": t.chunks, "MmaN": t.mmaN(),
		"ClusterM": t.clusterM, "ClusterK": t.clusterK, "BlocksPerSM": t.blocksPerSM,
		"Stages": d.stages, "EpilogueStages": d.epilogue, "ScaleStages": j.scaleStages(t, d),
	})
	kernel.NoPDL = !b.Switch("pdl", true)
	prefetched := b.Knob("prefetch_stages", 1+ops.Bit(j.isSkinny())*(32<<10)/(t.m()*blockSide), 1, 1024) - 1
	stored := 16 * ops.Bit(d.epilogue > 0) // the rows of a box
	b.Launch(kernel, g, new(ops.Params).
		Struct("a", operandMaps(j.a.codes, t.m()*ops.Bit(!j.packed()))).Struct("b", operandMaps(j.b.codes, t.n/t.clusterM)).
		TensorMap("out", ops.TensorMapOf(j.out, storedColumns, stored)).
		TensorMap("out_rest", ops.TensorMapOf(j.out, t.n%storedColumns, stored*ops.Bit(!j.packed()))).
		Struct("job", j.params(tiles)).Int("prefetched", prefetched))
	return err
}
