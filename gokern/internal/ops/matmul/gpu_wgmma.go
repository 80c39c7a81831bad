package matmul

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// tiling is the shape of kernels/matmul/wgmma.cuh for a call.
type tiling struct {
	swap               bool  // the transpose is computed, which puts a call's few rows along the instruction's N
	m, n               int64 // of a tile
	warpgroups         int64 // warpgroups that multiply
	pingpong           bool  // each takes a tile of its own
	clusterM, clusterN int64
	clusterK           int64
	pdl                bool // the default variant's launch is a dependent one
	blocksPerSM        int64
}

// store is the kernel's StoreMethod.
type store string

const (
	directStore        store = "direct_store"
	tmaStore           store = "tma_store"
	transposedTMAStore store = "transposed_tma_store"
	stagedStore        store = "staged_store"
)

// chunk is how many columns leave through shared memory at a time.
const chunk = 64

func (t tiling) Knobs() map[string]int64 {
	return map[string]int64{
		"swap_ab": ops.OnOff(t.swap), "tile_m": t.m, "tile_n": t.n, "warpgroups": t.warpgroups, "pingpong": ops.OnOff(t.pingpong),
		"cluster_m": t.clusterM, "cluster_n": t.clusterN, "cluster_k": t.clusterK, "pdl": ops.OnOff(t.pdl), "blocks_per_sm": t.blocksPerSM,
	}
}

func (t tiling) cluster() int64 { return t.clusterM * t.clusterN * t.clusterK }

// groupM returns how many rows of clusters the tile scheduler visits together.
func (t tiling) groupM() int64 { return max(2048/t.m/t.clusterM, 1) }

// mmaM returns how many times 64 rows a warpgroup holds.
func (t tiling) mmaM() int64 {
	if t.pingpong {
		return t.m / 64
	}
	return t.m / 64 / t.warpgroups
}

func (t tiling) threads() int64 {
	if t.warpgroups > 1 && t.mmaM()*t.n >= []int64{2: 224, 3: 160}[t.warpgroups] {
		return 128*t.warpgroups + 128
	}
	return 128*t.warpgroups + 32
}

// reductionBytes returns the shared memory that split-K's reduction needs.
func (t tiling) reductionBytes() int64 {
	return ops.SplitKBytes(t.warpgroups, t.mmaM()*t.n, t.clusterK)
}

// oriented returns the job that the kernel computes.
func (j job) oriented(t tiling) job {
	if t.swap {
		return j.transposed()
	}
	return j
}

// The methods below are of an oriented job.

func (j job) kTiles() int64 { return ops.CeilDiv(j.k()*j.size(), swizzleBytes) }

// tensorCoreInterval returns the steps between promotions, if k is split so many ways.
func (j job) tensorCoreInterval(b *ops.Builder, clusterK int64) int64 {
	return b.PromotionInterval(ops.CeilDiv(j.k(), clusterK), swizzleBytes/j.size(), ops.MaxChain(j.a.Type))
}

// fits reports whether the kernel can be built with a tiling.
func (j job) fits(gpu *driver.Properties, t tiling) bool {
	return (t.pingpong || t.mmaM()*64*t.warpgroups == t.m) &&
		t.mmaM()*t.n <= []int64{1: 384, 2: 384, 3: 192}[t.warpgroups] && (!t.pingpong || t.warpgroups == 2) &&
		(t.clusterM == 1 || t.n%16 == 0) && (!j.tf32 || majorOf(j.b) == kMajor) && (j.im2col == nil || (!t.swap && t.clusterN == 1)) &&
		(j.fusion == nil || (!t.swap && t.clusterK == 1 && t.n%chunk == 0)) &&
		j.joined.fits(t) && t.cluster() <= gpu.Cluster && (t.clusterK == 1 || (t.clusterK <= j.kTiles() && !t.pingpong))
}

func (j job) store(t tiling) store {
	switch {
	case j.fusion != nil && j.fusion.Out.Present():
		return tmaStore
	case j.fusion != nil && j.fusion.Long:
		return stagedStore
	case j.fusion != nil || j.out.Type.Size() > 2 || t.clusterK > 1 || t.n < 16:
	case j.outInRows() && ops.TMAStorable(j.out):
		return tmaStore
	case j.outInRows():
		return stagedStore
	case t.n > maxSwapped && ops.TMAStorable(transpose(j.out)):
		return transposedTMAStore
	}
	return directStore
}

// sharedLayout has the sizes that make up the kernel's Shared.
type sharedLayout struct {
	stage         int64
	epilogueStage int64 // for the result, in all the warps together
}

func (j job) sharedLayout(t tiling, how store) sharedLayout {
	width, tileK := t.n, swizzleBytes/j.size()
	if majorOf(j.b) == mnMajor {
		width = ops.RoundUp(width, tileK)
	}
	return sharedLayout{(t.m + width) * swizzleBytes, t.warpgroups * 64 * chunk * j.size() * ops.Bit(how != directStore)}
}

// total returns the size of Shared, and room to align it.
func (p sharedLayout) total(stages, epilogueStages int64) int64 {
	return stages*(p.stage+16) + max(epilogueStages*p.epilogueStage, 1024) + 1024
}

// room returns the shared memory that a block may have. The driver reserves 1 KiB more for each.
func (t tiling) room(gpu *driver.Properties) int64 {
	return (gpu.SharedPerBlock+1024)/t.blocksPerSM - 1024
}

// depths returns the stages of the epilogue, and those of the mainloop that fit beside them. The mainloop's fourth is worth
// more than the epilogue's second.
func (p sharedLayout) depths(room int64) (epilogueStages, stages int64) {
	beside := func(epilogueStages int64) int64 { return (room - p.total(0, epilogueStages)) / (p.stage + 16) }
	epilogueStages = 2 - ops.Bit(beside(2) < min(beside(1), 4))
	return epilogueStages, min(beside(epilogueStages), 16)
}

func (j job) planWgmma(b *ops.Builder) error {
	t, ranking := j.chooseTiling(b.GPU)
	t.swap, t.pingpong = b.Switch("swap_ab", t.swap), b.Switch("pingpong", t.pingpong)
	t.m, t.n, t.warpgroups = b.Knob("tile_m", t.m, 64, 256), b.Knob("tile_n", t.n, 8, 256), b.Knob("warpgroups", t.warpgroups, 1, 3)
	t.clusterM, t.clusterN = b.Knob("cluster_m", t.clusterM, 1, 2), b.Knob("cluster_n", t.clusterN, 1, 2)
	t.clusterK = b.Knob("cluster_k", t.clusterK, 1, 8)
	if j = j.oriented(t); !j.fits(b.GPU, t) {
		return b.Refuse("has no kernel for this input with the tiling %+v", t)
	}
	scheduler := j.scheduler(t.m*t.clusterM, t.n*t.clusterN, b.Knob("group_m", t.groupM(), 1, 1024))
	if scheduler.Count() > ops.MaxCoordinate {
		return b.Refuse("needs %d tiles for this input, and has at most %d", scheduler.Count(), ops.MaxCoordinate)
	}

	t.blocksPerSM = b.Knob("blocks_per_sm", t.blocksPerSM, 1, 4)
	shared := j.sharedLayout(t, j.store(t))
	epilogueStages, stages := shared.depths(t.room(b.GPU))
	if j.fusion != nil && j.fusion.Long && shared.total(stages+1, 1) <= t.room(b.GPU) { // its streams delay the mainloop's loads
		epilogueStages, stages = 1, stages+1
	}
	epilogueStages, stages = b.Knob("epilogue_stages", epilogueStages, 1, 2), b.Knob("stages", stages, 1, 32)
	if stages < 2 || shared.total(stages, epilogueStages) > t.room(b.GPU) || (t.blocksPerSM > 1 && t.threads()%128 == 0) ||
		(t.clusterK > 1 && t.reductionBytes() > stages*shared.stage) {
		return b.Refuse("cannot fit %d stages with the tiling %+v", stages, t)
	}

	clusters := scheduler.Count()
	if t.clusterK == 1 { // the kernel is then persistent
		clusters = min(clusters, ops.MaxActiveClusters(b.GPU, t.cluster())*t.blocksPerSM)
	}
	g := ops.Grid(clusters*t.cluster(), 1, t.threads())
	g.Shared, g.Cluster = shared.total(stages, epilogueStages), t.cluster()*ops.Bit(t.cluster() > 1)
	config := ops.Config{
		"Warpgroups": t.warpgroups, "MmaM": t.mmaM(), "TileN": t.n, "Pingpong": t.pingpong,
		"ClusterM": t.clusterM, "ClusterN": t.clusterN, "ClusterK": t.clusterK,
		"KMajorA": majorOf(j.a) == kMajor, "KMajorB": majorOf(j.b) == kMajor, "Stages": stages, "Store": j.store(t), "EpilogueStages": epilogueStages,
		"BlocksPerSM": t.blocksPerSM, "PromotionInterval": j.tensorCoreInterval(b, t.clusterK),
	}
	design := j.plainWgmma
	if j.joined.Layers != nil {
		design = j.layersWgmma
	} else if j.fusion != nil {
		design = j.fusedWgmma
	}
	kernel, params := design(t, scheduler, config)
	kernel.NoPDL, kernel.Ranking = !b.Switch("pdl", t.pdl), ranking
	b.Launch(kernel, g, params)
	return nil
}

// outMaps returns the maps of an oriented result for tiles of so many columns: for their whole chunks, and for the rest.
func outMaps(out ops.View, how store, columns int64) (whole, rest ops.TensorMap) {
	of := func(width int64) ops.TensorMap {
		if how == transposedTMAStore {
			return ops.TensorMapOf(transpose(out), 16, width)
		}
		return ops.TensorMapOf(out, width, 16*ops.Bit(how == tmaStore))
	}
	return of(chunk * ops.Bit(columns >= chunk)), of(columns % chunk)
}

// plainWgmma returns the kernel of kernels/matmul/wgmma.cuh, given its mainloop's arguments.
func (j job) plainWgmma(t tiling, scheduler ops.TileScheduler, config ops.Config) (ops.Kernel, *ops.Params) {
	stored := j.out
	if j.fusion != nil && j.fusion.Out.Present() {
		stored = j.fusion.Out
	}
	whole, rest := outMaps(stored, j.store(t), t.n)
	p := new(ops.Params)
	if j.im2col != nil {
		p.Struct("a", new(ops.Params).Im2colMap("whole", j.im2col.tensorMap(t.m)).TensorMap("edge", ops.TensorMapOf(j.b, 0, 0)))
	} else {
		p.Struct("a", operandMaps(j.a, t.m, t.clusterN))
	}
	p.Struct("b", operandMaps(j.b, t.n, t.clusterM)).TensorMap("out", whole).TensorMap("out_rest", rest)
	p.Struct("job", j.params()).TileScheduler("scheduler", scheduler)

	// The batch's own loops, with each stride counted along its tensor map's third axis.
	all := j.batchLoops()
	offsets := all
	offsets.Views, offsets.Strides = nil, nil
	for _, i := range []int{1, 2, 0} {
		unit, _ := ops.BatchAxisOf(j.matrices()[i])
		strides := slices.Clone(all.Strides[i])
		for axis := range strides {
			strides[axis] = strides[axis] / unit * all.Views[i].Type.Size()
		}
		offsets.Views, offsets.Strides = append(offsets.Views, all.Views[i]), append(offsets.Strides, strides)
	}
	return j.kernel(wgmma, "MatmulWgmma", 2, config), p.Walk("map_offsets", offsets)
}

func promotes256(v ops.View) bool { return pitch(v)%(2*swizzleBytes) == 0 }

// operandMaps returns the OperandMaps for tiles of so many rows, of which each of several blocks multicasts a slice.
func operandMaps(v ops.View, tileRows, multicast int64) *ops.Params {
	tileK, slice := swizzleBytes/v.Type.Size(), tileRows/multicast
	whole, edge := ops.TensorMapOf(v, tileK, slice*ops.Bit(rows(v) >= slice)), ops.TensorMapOf(v, tileK, rows(v)%slice)
	if majorOf(v) == mnMajor {
		whole, edge = ops.TensorMapOf(transpose(v), tileK, tileK/multicast), ops.TensorMapOf(v, 0, 0)
	}
	whole.Promote256, edge.Promote256 = promotes256(v), promotes256(v)
	return new(ops.Params).TensorMap("whole", whole).TensorMap("edge", edge)
}

// OperandMaps returns those of an operand that is aligned either way round, for the kernels of other families.
func OperandMaps(v ops.View, tileRows, multicast int64) *ops.Params {
	return operandMaps(v, tileRows, multicast)
}
