package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// wgmmaCosts are the coefficients by which wgmma's tilings are ranked, in nanoseconds unless they are factors. A line is
// 128 bytes of an operand's row, and an element is one of the result's tile.
type wgmmaCosts struct {
	SMs, GPCs int64 // of the GPU that was timed

	// What a k-tile needs of each resource.
	TensorCores     float64 // for 32 elements
	SharedMemory    float64 // for a line that is written or read there
	L2              float64 // for a line, shared by the whole GPU
	Load            float64 // for a line that one SM takes in
	Latency         float64 // of a load, which the pipeline's other stages divide
	ShortestKTile   float64
	BytesPerNs      float64 // of DRAM
	ClockThrottling float64 // for 32 elements, if every SM is busy: the tensor cores then run at a slower clock

	// Factors on those.
	StraddledLines    float64 // added to Load's, as far as an operand's lines straddle L2's
	StraddledSectors  float64 // and if they straddle its sectors
	MisalignedL2      float64 // the part of those two that is added to L2's
	MulticastL2       float64
	MulticastLoad     float64
	MulticastLatency  float64
	Write             float64 // of a byte of the result, beside one that is read
	TransposedWrite   float64 // added to that
	MulticastKTile    float64 // added to the whole k-tile's, as the next two are
	PingpongUnicast   float64 // under ping-pong the pipeline has no pause in which to catch up
	PingpongSlowStore float64

	// The epilogue, for an element.
	Epilogue        float64 // of each tile but the last. Ping-pong hides it.
	LastEpilogue    float64
	Activation      float64 // other than relu
	StagedStore     float64
	TransposedStore float64

	// Split-K in a cluster, for a tile.
	Reduction           float64
	ReductionPerBlock   float64
	ReductionPerElement float64

	// Once.
	MulticastLaunch float64
	NoPDL           float64
}

// problem is what the model needs of a job.
type problem struct {
	gpu                    *driver.Properties
	m, n, matrices, kTiles int64
	pitchA, pitchB         int64
	readBytes, outBytes    float64
	activation, transposed float64 // 0 or 1
	stored                 float64 // results for each accumulator
}

func (j job) problem(gpu *driver.Properties) *problem {
	a := j.a
	if j.im2col != nil {
		a = j.im2col.Images
	}
	return &problem{
		gpu: gpu, m: j.m(), n: j.n(), matrices: batch(j.out).Count(), kTiles: j.kTiles(), pitchA: pitch(j.a), pitchB: pitch(j.b),
		readBytes: float64(a.Bytes()) + float64(j.b.Bytes()), outBytes: float64(j.out.Bytes()) * j.joined.stored(),
		activation: flag(j.activation != "" && j.activation != "relu"), transposed: flag(!j.outInRows()), stored: j.joined.stored(),
	}
}

// nanoseconds estimates a candidate's time, less what all of a call's share.
func (w *wgmmaCosts) nanoseconds(c candidate) float64 {
	p := c.problem
	tilesM, tilesN := ops.CeilDiv(p.m, c.m), ops.CeilDiv(p.n, c.n)
	rows, columns := ops.CeilDiv(tilesM, c.clusterM), ops.CeilDiv(tilesN, c.clusterN)
	waves := float64(ops.CeilDiv(p.matrices*rows*columns, ops.MaxActiveClusters(p.gpu, c.cluster())))
	active, kTiles := float64(p.matrices*rows*columns)/waves, waves*float64(ops.CeilDiv(p.kTiles, c.clusterK))
	m, n, busySMs, multicast := float64(c.m), float64(c.n), active*float64(c.cluster()), c.cluster() > c.clusterK

	// The mainloop. A k-tile has so many lines of each operand, on average.
	a, b := float64(p.m)/float64(tilesM), float64(p.n)/float64(tilesN)
	misalignedA, misalignedB := w.misalignment(p.pitchA), w.misalignment(p.pitchB)
	sharersA, sharersB := w.l2Sharers(c.tiling, active, float64(rows), float64(columns))
	l2 := w.L2 * busySMs * (a*(1+w.MisalignedL2*misalignedA)*scaled(c.clusterN > 1, w.MulticastL2)/sharersA +
		b*(1+w.MisalignedL2*misalignedB)*scaled(c.clusterM > 1, w.MulticastL2)/sharersB)
	loads := w.Load * (a*(1+misalignedA)*scaled(c.clusterN > 1, w.MulticastLoad) + b*(1+misalignedB)*scaled(c.clusterM > 1, w.MulticastLoad))
	tensorCores, sharedMemory := w.TensorCores*m*n/32, w.SharedMemory*(2*m+n*(1+m/64))
	latency := w.Latency * scaled(multicast, w.MulticastLatency) / float64(c.stages-1)
	dram := (p.readBytes + p.outBytes*(w.Write+w.TransposedWrite*p.transposed)) / w.BytesPerNs / kTiles
	kTile := ops.SmoothMax(tensorCores, sharedMemory, l2, loads, latency, w.ShortestKTile, dram) + w.ClockThrottling*busySMs/float64(w.SMs)*a*b/32

	slow, transposed := w.Activation*p.activation+w.StagedStore*flag(c.store == stagedStore), w.TransposedStore*p.transposed
	epilogues := m * n * p.stored * ((waves-1)*(w.Epilogue+slow+transposed)*flag(!c.pingpong) + w.LastEpilogue + slow/2 + transposed)
	steady := flag(c.pingpong && waves > 2)
	kTile *= 1 + steady*(w.PingpongUnicast*flag(c.cluster() == 1)+w.PingpongSlowStore*flag(slow > 0 && c.n%chunk != 0)) + w.MulticastKTile*flag(multicast)

	reductions := flag(c.clusterK > 1) * waves * (w.Reduction + w.ReductionPerBlock*float64(c.clusterK) + w.ReductionPerElement*m*n)
	return kTiles*kTile + epilogues + reductions + w.MulticastLaunch*flag(multicast) + w.NoPDL*flag(!c.pdl)
}

// l2Sharers returns how many of the active clusters load the same tile of a, and of b, from the same GPC. L2 serves those
// as one request. Without PDL or clusters, blocks land on an idle GPU in order; otherwise, as if at random.
func (w *wgmmaCosts) l2Sharers(t tiling, active, rows, columns float64) (ofA, ofB float64) {
	inGPC, groupM := max(active/float64(w.GPCs), 1), min(float64(t.groupM()), rows)
	if !t.pdl && t.cluster() == 1 {
		return inGPC / min(groupM, inGPC), inGPC / (1 + (inGPC-1)/groupM)
	}
	activeRows, chance := min(max(groupM, active/columns), rows, active), (inGPC-1)/max(active-1, 1)
	return 1 + (min(active/activeRows, columns)-1)*chance, 1 + (activeRows-1)*chance
}

// misalignment returns how much more a line costs in an operand whose rows do not start on L2's lines, or even its sectors.
func (w *wgmmaCosts) misalignment(pitch int64) float64 {
	bytes := pitch | swizzleBytes
	return w.StraddledLines*(1-float64(bytes&-bytes)/swizzleBytes) + w.StraddledSectors*flag(bytes%32 != 0)
}

func flag(b bool) float64 { return float64(ops.Bit(b)) }

// scaled returns a factor if it applies, and otherwise 1.
func scaled(applies bool, factor float64) float64 { return 1 + flag(applies)*(factor-1) }
