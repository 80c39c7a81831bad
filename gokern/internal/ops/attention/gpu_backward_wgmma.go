package attention

import (
	"math"

	"gokern/gokern/internal/ops"
)

// width returns the columns of the tiles of kernels/attention/backward_wgmma.cuh.
func (j backwardJob) width() int64 { return ops.PowerOfTwo(max(j.dim(), j.valueDim(), 64)) }

// backwardTile returns the queries of one of that kernel's steps, and the keys of a work tile.
func (j backwardJob) backwardTile() (tileM, tileN int64) {
	return 64 << ops.Bit(j.width() == 64), 128 >> ops.Bit(j.width() == 256)
}

// canPair reports whether a block may take a work tile together with its mirror image. In order, a tile could not wait for
// another that its block has yet to take.
func (j backwardJob) canPair() bool { return j.ragged == nil && !j.deterministic }

// busiestSteps estimates the time of the busiest SM, in steps.
func (p *backwardPlan) busiestSteps(splits int64, paired bool) float64 {
	const prologue, storeAndMerge = 1.5, 3 // of a work tile, and what a split one adds
	typical := p.typicalPrefill()
	tileM, tileN := p.backwardTile()
	tiles, sms := ops.CeilDiv(max(typical.visibleKeys(), 1), tileN), p.b.GPU.SMs
	steps := func(queries int64) float64 {
		return float64(ops.CeilDiv(queries, tileM)*p.group()/splits) + prologue + storeAndMerge*float64(ops.Bit(splits > 1))
	}
	longest := steps(typical.queries())
	if typical.window > 0 {
		longest = steps(min(typical.queries(), typical.window+tileN))
	}
	mean, heads := min(longest, steps(typical.visiblePairs()/(tiles*tileN)+tileN/2)), typical.batch()*p.kvHeads()*splits
	if paired {
		return float64(ops.CeilDiv(heads*ops.CeilDiv(tiles, 2), sms)) * 2 * mean
	}
	waves := float64(heads*tiles) / float64(sms)
	return min(math.Ceil(waves)*longest, waves*mean+longest/2+max(longest/2-waves*mean, 0))
}

// chooseKeyTiles returns the splits, and whether work tiles are paired.
func (p *backwardPlan) chooseKeyTiles() (splits int64, paired bool) {
	least := math.Inf(1)
	for _, s := range p.possibleSplits() {
		for _, pairs := range []bool{false, true}[:1+ops.Bit(p.canPair() && p.causal != everyKey && p.window == 0)] {
			if steps := p.busiestSteps(s, pairs); steps < least {
				least, splits, paired = steps, s, pairs
			}
		}
	}
	return splits, paired
}

func (p *backwardPlan) planWgmma() {
	b, width := p.b, p.width()
	tileM, tileN := p.backwardTile()
	splits, paired := p.chooseKeyTiles()
	p.clearUnseen(nil, p.split(splits))
	doneBytes := 4 * p.batch() * p.kvHeads() * p.splits
	p.state = b.Zeroed(ops.Alignment + doneBytes + 8*p.statistics.Count()/3*ops.Bit(p.deterministic))
	done, turns := p.state.Moved(ops.Alignment), p.state.Moved(ops.Alignment+doneBytes)
	sums, _ := p.planStatistics(width)

	tiles, pairedTiles := p.listTiles(tileN, true), int64(0)
	if p.canPair() && b.Switch("paired", paired) {
		pairedTiles = ops.CeilDiv(p.visibleKeys(), tileN)
		tiles = p.denseTiles(ops.CeilDiv(pairedTiles, 2), p.kvHeads()*p.splits)
	}
	staged := p.deterministic || (width < 256 && b.Switch("staged_sums", true))
	g := ops.Grid(min(tiles.count, b.GPU.SMs), 1, 384)
	stageBytes := 2*headTileBytes(tileM, width) + 8*tileM
	g.Shared = 2*headTileBytes(tileN, width) + 2*headTileBytes(128, tileM) + 2*64*64*4*ops.Bit(staged) + 512 + 1024
	most := min((b.GPU.SharedPerBlock-g.Shared)/stageBytes, 4)
	stages := b.Knob("stages", min(most, 3), 1, most)
	g.Shared += stages * stageBytes

	headDim, headDimV := p.padded()
	params := withMaps([]string{"q", "k", "v", "grad"}, []ops.View{p.q, p.k, p.v, p.grad}, []int64{tileM, tileN, tileN, tileM}, p.params(), p.ragged != nil)
	p.launch(wgmma, "wgmma", "Wgmma", ops.Config{
		"HeadDim": headDim, "HeadDimV": headDimV, "Width": width, "Ordered": p.deterministic, "StagedSums": staged, "Stages": stages,
		"Pingpong": b.Switch("pingpong", true), "EarlyDq": width < 256 && b.Switch("early_dq", false),
		"StepsInRegs": b.Knob("steps_in_regs", 1, 1, headDimV/16+1) - 1, "PromotionInterval": b.PromotionInterval(p.chain(true), tileM, ops.MaxChain(p.out.Type)),
	}, g, tiles.after(params).Int("paired_tiles", pairedTiles).Address("state", p.state).Address("sums", sums).Address("done", done).Address("turns", turns))

	plain, rows := p.withoutScores(), p.denseTiles(p.statistics.Shape[2]/tileM, p.heads())
	plain.launch("finish", "sums", "Finish", ops.Config{"Width": width}, ops.Grid(rows.count, 1, 256),
		new(ops.Params).Struct("job", plain.params()).Struct("list", rows.list).Address("sums", sums).Address("done", done).
			Bool("early", staged && p.ragged == nil && b.Switch("early_finish", true)))
}
