package sorting

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// selection is how clusters select from rows, as in kernels/sorting/select.cuh. No result depends on it.
type selection struct {
	x                ops.View
	axis             int
	rows             int64
	cluster, threads int64
	vectorsPerBlock  int64
	slice            int64 // the entries that each block sorts, if the blocks merge theirs
}

const (
	leastCapacity = 256 // of the list of candidates
	// Three parts of this size share one of Hopper's SMs, so that two blocks load while a third selects.
	usualPartBytes = 64 << 10
	leastPartBytes = 8 << 10 // that is worth a block, where there are too few rows to fill the GPU
)

func largestCluster(gpu *driver.Properties) int64 { return ops.PowerOfTwo(gpu.Cluster+1) / 2 }

// newSelection chooses a cluster of at least so many blocks.
func newSelection(b *ops.Builder, x ops.View, axis int, least int64) (selection, error) {
	s := selection{x: x, axis: axis, rows: x.Count() / x.Shape[axis], cluster: least}
	bytes := x.Shape[axis] * x.Type.Size()
	if x.Phase != 0 || !x.Without(axis).StridesDivide(ops.Alignment) {
		bytes += ops.Alignment - x.Type.Size() // for the padding before a row
	}
	largest := largestCluster(b.GPU)
	for s.cluster < largest && (bytes > s.cluster*usualPartBytes || (bytes >= 2*s.cluster*leastPartBytes && s.rows*s.cluster <= b.GPU.SMs/2)) {
		s.cluster *= 2
	}
	s.cluster = b.Knob("cluster", s.cluster, 1, largest)
	s.vectorsPerBlock = ops.CeilDiv(bytes, s.cluster*ops.Alignment)
	s.threads = 256
	if part := s.vectorsPerBlock * ops.Alignment; part > b.GPU.SharedPerBlock/2 || (part > 2*leastPartBytes && 4*s.rows*s.cluster <= 3*b.GPU.SMs) {
		s.threads = 512 // a block has its SM nearly to itself
	}
	if s.threads = b.Threads(s.threads); s.threads != ops.PowerOfTwo(s.threads) || s.cluster != ops.PowerOfTwo(s.cluster) {
		return s, b.Refuse("needs threads and cluster to be powers of two")
	}
	return s, nil
}

func (s selection) width() int64 { return s.x.Shape[s.axis] }

// keyBytes returns the size of a key, and entryBytes that of one with its index.
func (s selection) keyBytes() int64 { return max(s.x.Type.Size(), 4) }
func (s selection) entryBytes() int64 {
	return 2 * max(s.keyBytes(), 4<<ops.Bit(ops.Index(s.width()) == "u64"))
}

// staticShared bounds the size of Selection::Shared and the slice.
func (s selection) staticShared(capacity int64) int64 {
	const histogram = digits * 8
	list := capacity * s.entryBytes()
	return 2*max(s.threads*s.keyBytes(), histogram, list) + histogram + list + s.slice*s.entryBytes() + 1024
}

// launch completes a kernel's Config and Params, which end with a RowShape and the rows.
func (s selection) launch(b *ops.Builder, k ops.Kernel, capacity int64, p *ops.Params, rows ops.Loops) error {
	g := driver.Geometry{Grid: [3]int64{s.rows * s.cluster, 1, 1}, Block: [3]int64{s.threads, 1, 1}}
	if s.cluster > 1 {
		g.Cluster = s.cluster
	}
	partBytes := s.vectorsPerBlock * ops.Alignment
	fits := partBytes+s.staticShared(capacity) <= b.GPU.SharedPerBlock
	held := b.Switch("on_chip", fits)
	if held && !fits {
		return b.Refuse("needs a block's part of a row to fit shared memory, but it has %d bytes", partBytes)
	}
	g.Shared = max(partBytes*ops.Bit(held), s.cluster*s.slice*s.entryBytes())
	registers := int64(80) // that a thread needs so as not to spill
	if s.entryBytes() > 8 || !held {
		registers = 128
	}
	k.Name += "_" + s.x.Type.Short()
	k.Config.With(ops.Config{
		"Element": s.x.Type, "Index": ops.Index(s.width()), "Threads": s.threads, "Held": held, "Capacity": capacity, "Rank": rows.KernelRank(),
		"BlocksPerSM": min(b.Knob("blocks_per_sm", min(max(65536/registers/s.threads, 1), 16), 1, 16), b.GPU.ThreadsPerSM/s.threads),
	})
	shape := new(ops.Params).Stride("step", s.x, s.axis).Int("width", s.width()).Int("cluster", s.cluster).Int("vectors_per_block", s.vectorsPerBlock)
	b.Launch(k, g, p.Struct("shape", shape).Walk("rows", rows))
	return nil
}
