package attention

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

const (
	maxBackwardLength = maxLength / 2
	paddedTile        = 128 // every tile of queries divides it
)

// backwardPlan is a backward pass and the scratch that its kernels share.
type backwardPlan struct {
	backwardJob
	b                    *ops.Builder
	statistics           ops.View // (3, batch * heads, padded queries)
	state                ops.View // a BackwardState
	splits               int64    // of a KV head's query heads
	partialDK, partialDV ops.View
}

func (j backwardJob) planGPU(b *ops.Builder) error {
	if max(j.queries(), j.keys()) > maxBackwardLength || (j.ragged != nil && (!j.countsIn32Bits() || j.keys()*j.heads() > maxLength)) {
		return b.Refuse("needs at most %d queries and keys, and twice as many packed tokens times heads", maxBackwardLength)
	}
	variant := b.Variant
	if variant == ops.Default {
		for _, variant = range []ops.Variant{wgmma, mma, tiled} {
			if j.refusal(b.GPU, variant) == "" {
				break
			}
		}
	}
	if why := j.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	shape := tensor.Shape{3, j.batch() * j.heads(), ops.RoundUp(j.queries(), paddedTile)}
	p := &backwardPlan{backwardJob: j, b: b, splits: 1, statistics: b.Scratch(tensor.Dense(j.out.Type.Compute(), shape, nil))}
	if variant == tiled {
		p.planTiled()
	} else {
		p.planOnTensorCores(variant)
	}
	if j.ragged != nil {
		p.splits = 1
		p.launch("invalid", "job", "Invalid", nil, ops.Grid(b.GPU.SMs, 1, 256), new(ops.Params).Struct("job", p.params()))
	}
	return nil
}

func (j backwardJob) refusal(gpu *driver.Properties, variant ops.Variant) string {
	switch {
	case variant == tiled:
		return ""
	case gpu.Arch < 80:
		return fmt.Sprintf("needs sm_80 or later, but this GPU is sm_%d", gpu.Arch)
	case j.out.Type.Size() > 2:
		return fmt.Sprintf("needs a 16-bit type, but the type is %v", j.out.Type)
	case variant == wgmma && j.width() > mostColumns:
		return fmt.Sprintf("needs head sizes up to %d", mostColumns)
	case variant == mma && j.mmaSharedBytes(1, 16) > gpu.SharedPerBlock:
		return fmt.Sprintf("cannot fit heads of %d and %d in this GPU's shared memory", j.dim(), j.valueDim())
	case variant == wgmma && j.deterministic && j.width() > 128:
		return "needs head sizes up to 128 to repeat its bits"
	case j.batch()*j.heads()*ops.CeilDiv(max(j.queries(), j.keys()), 64) > ops.MaxCoordinate/2:
		return fmt.Sprintf("needs at most %d tiles", ops.MaxCoordinate/2)
	}
	j.ragged = nil // whose keys may be copied, since their gradient is as large
	return j.job.refusal(gpu, variant)
}

// seesEveryKey reports whether it is known that each key lies in a work tile.
func (j backwardJob) seesEveryKey() bool {
	return j.ragged == nil && !present(j.lengths) && j.visibleKeys() == j.keys()
}

// clearUnseen clears the gradients that work tiles may leave out.
func (p *backwardPlan) clearUnseen(ofQueries, ofKeys []ops.View) {
	if p.seesEveryKey() {
		return
	}
	if p.ragged != nil {
		ofKeys = append(ofKeys, ofQueries...)
	}
	for _, v := range ofKeys {
		if present(v) && v.Count() > 0 {
			p.b.Clear(p.b, v)
		}
	}
}

// params returns a BackwardJob.
func (p *backwardPlan) params() *ops.Params {
	heads := func(v ops.View) *ops.Params { return headsOf(p.orOut(v), p.ragged != nil) }
	return p.job.params().Struct("grad", heads(p.grad)).Struct("grad_lse", heads(p.gradLSE)).Bool("has_grad_lse", present(p.gradLSE)).
		Struct("dq", heads(p.dq)).Struct("dk", heads(p.dk)).Struct("dv", heads(p.dv)).Struct("sink_terms", heads(p.sinkTerms)).
		Address("offsets", p.statistics).Address("deltas", p.statistics.Moved(p.statistics.Strides[0])).
		Address("bases", p.statistics.Moved(2*p.statistics.Strides[0])).Int("padded_queries", p.statistics.Shape[2]).
		Divisor("splits", p.splits).Int("heads_per_split", p.group()/p.splits).
		Struct("partial_dk", heads(p.partialDK)).Struct("partial_dv", heads(p.partialDV))
}

func (p *backwardPlan) launch(name any, header, design string, config ops.Config, g driver.Geometry, params *ops.Params) {
	p.b.Launch(p.kernel(fmt.Sprint("backward_", name), "backward_"+header, "AttentionBackward"+design, config), g, params)
}

// withoutScores returns the plan as a kernel that computes no scores takes it, so that one such kernel serves more calls.
func (p *backwardPlan) withoutScores() *backwardPlan {
	plain := *p
	plain.mask, plain.softcap, plain.dropout = ops.View{}, ops.Arg{}, ops.Arg{}
	return &plain
}

// workList is a BackwardJob's List, and the most work tiles that it can have.
type workList struct {
	list  *ops.Params
	count int64
}

func (w workList) after(p *ops.Params) *ops.Params {
	return p.Struct("list", w.list).Int("count", w.count)
}

func (p *backwardPlan) denseTiles(tiles, heads int64) workList {
	return workList{new(ops.Params).Divisor("tiles", tiles).Divisor("heads", heads), p.batch() * heads * tiles}
}

// listTiles lists the work tiles of so many queries, or else of so many keys.
func (p *backwardPlan) listTiles(rows int64, byKeys bool) workList {
	length, heads := p.queries(), p.heads()
	if byKeys {
		length, heads = p.visibleKeys(), p.kvHeads()*p.splits
	}
	if p.ragged == nil {
		return p.denseTiles(ops.CeilDiv(length, rows), heads)
	}
	if byKeys {
		length = p.keys()
	}
	slots, plain := length/rows+max(p.sequences, 1), p.withoutScores()
	list := newTileList(p.b, slots, heads)
	// A key's place in L2 stands for its queries, their gradients and their sums.
	keysInL2 := max(l2ForKeys(p.b.GPU)/((3*p.dim()+p.valueDim())*p.out.Type.Size()*p.group()), 1)
	plain.launch("schedule", "job", "Schedule", nil, ops.Grid(1, 1, 256), new(ops.Params).Struct("job", plain.job.params()).Struct("list", list).
		Divisor("tile_rows", rows).Int("rows_per_query", ops.Bit(!byKeys)).Int("decode_queries", 0).Int("keys_in_l2", p.b.Knob("keys_in_l2", keysInL2, 1, maxLength)))
	return workList{list, slots * heads}
}

// chain returns how many terms a query's or a key's sums take.
func (p *backwardPlan) chain(byKeys bool) int64 {
	if !byKeys {
		return p.visibleKeys()
	}
	if p.window > 0 {
		return min(p.queries(), p.window+paddedTile) * p.group() / p.splits
	}
	return p.queries() * p.group() / p.splits
}

func (p *backwardPlan) planTiled() {
	p.clearUnseen([]ops.View{p.dq, p.sinkTerms}, []ops.View{p.dk, p.dv})
	size := p.out.Type.Compute().Size()
	for _, byKeys := range []bool{false, true}[:1+ops.Bit(p.keys() > 0)] {
		width := max(p.dim(), p.valueDim()*ops.Bit(byKeys), 1)
		columns := int64(64) << ops.Bit(width > 64 && size == 4)
		tiles, chunks := p.listTiles(64, byKeys), ops.CeilDiv(width, columns)
		g := ops.Grid(tiles.count*chunks, 1, 256)
		g.Shared = 2*64*9*ops.Alignment + 64*(64*size+ops.Alignment)
		p.launch(tiled, "tiled", "Tiled", ops.Config{"ByKeys": byKeys, "Columns": columns, "PromotionInterval": p.b.PromotionInterval(p.chain(byKeys), 64, 2048)},
			g, tiles.after(new(ops.Params).Struct("job", p.params())).Divisor("chunks", chunks))
	}
}

func (p *backwardPlan) planOnTensorCores(variant ops.Variant) {
	b := p.b
	for _, v := range []*ops.View{&p.q, &p.k, &p.v, &p.out, &p.grad} {
		*v = b.Aligned("attention", *v)
	}
	for _, v := range []*ops.View{&p.dq, &p.dk, &p.dv} {
		if result := *v; !ops.TMAStorable(result) {
			*v = b.AlignedScratch(result)
			defer func(scratch ops.View) { *v = result; elementwise.Copy(b, result, scratch) }(*v)
		}
	}
	if variant == wgmma {
		p.planWgmma()
	} else {
		p.planMma()
	}
	if p.splits > 1 {
		plain, vectors := p.withoutScores(), ops.CeilDiv(p.dim(), 4)+ops.CeilDiv(p.valueDim(), 4)
		count := p.batch() * p.kvHeads() * p.keys() * vectors
		plain.launch("merge", "rows", "Merge", nil, ops.Grid(count, 256, 256),
			new(ops.Params).Struct("job", plain.params()).Int("count", count).Divisor("vectors", vectors).Divisor("keys", p.keys()))
	}
}

// possibleSplits returns the numbers of parts into which a KV head's query heads can be split.
func (p *backwardPlan) possibleSplits() []int64 {
	found := []int64{1}
	for splits := int64(2); splits <= min(p.group(), 128) && p.batch()*p.kvHeads()*p.keys()*(p.dim()+p.valueDim()+8) <= ops.MaxCoordinate; splits++ {
		if p.group()%splits == 0 {
			found = append(found, splits)
		}
	}
	return found
}

// split sets the splits, to the divisor nearest below the knob's value, and returns the arrays to which work tiles of keys write.
func (p *backwardPlan) split(tuned int64) []ops.View {
	wanted := p.b.Knob("head_splits", tuned, 1, 128)
	for _, splits := range p.possibleSplits() {
		if splits <= wanted {
			p.splits = splits
		}
	}
	if p.splits == 1 {
		return []ops.View{p.dk, p.dv}
	}
	partial := func(width int64) ops.View {
		return p.b.Scratch(tensor.Dense(tensor.Float32, tensor.Shape{p.batch(), p.kvHeads() * p.splits, p.keys(), ops.RoundUp(width, 4)}, nil))
	}
	p.partialDK, p.partialDV = partial(p.dim()), partial(p.valueDim())
	return []ops.View{p.partialDK, p.partialDV}
}

// planStatistics also clears sums of dQ with so many columns. It returns them, and the tiles of queries for kernels on mma.
func (p *backwardPlan) planStatistics(sumColumns int64) (sums ops.View, queryTiles workList) {
	plain, rows := p.withoutScores(), p.denseTiles(p.statistics.Shape[2]/64, p.heads())
	if sums = p.statistics; sumColumns > 0 {
		sums = p.b.Scratch(tensor.Dense(tensor.Float32, tensor.Shape{rows.count, 64, sumColumns}, nil))
	}
	plain.launch("prepare", "rows", "Prepare", ops.Config{"HeadDimV": ops.RoundUp(p.valueDim(), 64), "SumColumns": sumColumns, "Whole": p.valueDim()%8 == 0}, ops.Grid(rows.count, 1, 256),
		new(ops.Params).Struct("job", plain.params()).Struct("list", rows.list).Address("state", p.state).Address("sums", sums))
	queryTiles = p.listTiles(16*p.warpsM(), false)
	plain.mask, plain.softcap = p.mask, p.softcap
	plain.launchMma("statistics", queryTiles, min(queryTiles.count, 2*p.b.GPU.SMs))
	return sums, queryTiles
}

// mmaSizes returns the head sizes as kernels/attention/backward_mma.cuh takes them.
func (j backwardJob) mmaSizes() (headDim, headDimV int64) {
	return j.inChunks(j.dim(), chunksOf(j.dim())), j.inChunks(j.valueDim(), chunksOf(j.valueDim()))
}

func (j backwardJob) mmaSharedBytes(warpsM, tileN int64) int64 {
	headDim, headDimV := j.mmaSizes()
	return headTileBytes(16*warpsM+2*tileN, headDim) + headTileBytes(16*warpsM+2*tileN, headDimV) + 16*tileN
}

// warpsM returns how many of its warps take rows of their own.
func (p *backwardPlan) warpsM() int64 {
	warps := int64(4)
	for warps*chunksOf(max(p.dim(), p.valueDim())) > mostWarps || p.mmaSharedBytes(warps, 16) > p.b.GPU.SharedPerBlock {
		warps /= 2
	}
	return warps
}

// backwardPart names one of its BackwardParts.
type backwardPart string

func (p *backwardPlan) launchMma(part backwardPart, tiles workList, blocks int64) {
	headDim, headDimV := p.mmaSizes()
	byKeys := part != "statistics" && part != "dq"
	held := map[backwardPart]int64{"dq": headDim, "dk": headDim, "dv": headDimV, "dk_dv": headDim + headDimV}[part]
	warpsM, chunks := p.warpsM(), chunksOf(held)
	held /= chunks
	tileN := int64(64) >> ops.Bit(held > 128 || headDim+headDimV > 256 || present(p.mask))
	g := ops.Grid(blocks, 1, 32*warpsM*chunks)
	shared := func() int64 { return p.mmaSharedBytes(warpsM, tileN) }
	for g.Shared = shared(); g.Shared > p.b.GPU.SharedPerBlock || (held > 192 && present(p.mask) && tileN > 16); g.Shared = shared() {
		tileN /= 2
	}
	config := ops.Config{"HeadDim": headDim, "HeadDimV": headDimV, "Warps": warpsM, "Chunks": chunks, "TileN": tileN, "Part": part + "_part", "PromotionInterval": 0}
	if held > 0 {
		config["PromotionInterval"] = p.b.PromotionInterval(p.chain(byKeys), tileN, ops.MaxChain(p.out.Type))
	}
	p.launch(part, "mma", "Mma", config, g, tiles.after(new(ops.Params).Struct("job", p.params())).Address("state", p.state))
}

func (p *backwardPlan) planMma() {
	var splits int64
	for _, splits = range p.possibleSplits() {
		if p.batch()*p.kvHeads()*ops.CeilDiv(p.visibleKeys(), 16*p.warpsM())*splits >= 4*p.b.GPU.SMs {
			break
		}
	}
	p.clearUnseen([]ops.View{p.dq}, p.split(splits))
	p.state = p.b.Zeroed(ops.Alignment)
	_, queryTiles := p.planStatistics(0)
	p.launchMma("dq", queryTiles, queryTiles.count)
	parts, keyTiles := []backwardPart{"dk_dv"}, p.listTiles(16*p.warpsM(), true)
	if headDim, headDimV := p.padded(); headDim+headDimV > 256 {
		parts = []backwardPart{"dk", "dv"}
	}
	for _, part := range parts {
		p.launchMma(part, keyTiles, keyTiles.count)
	}
}
