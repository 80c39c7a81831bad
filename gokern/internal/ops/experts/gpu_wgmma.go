package experts

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
)

// This file plans the grouped products of Hopper. Their tiles suit the load that experts would have if all were chosen alike.
// Any other load takes more or emptier tiles.

const (
	chunk       = 64 // columns that leave through shared memory at a time
	gatherWarps = 3  // and so the fewest stages
)

// mostBlocks bounds the grid of a persistent kernel. With few, even a small call gives each of them several tiles.
func mostBlocks(b *ops.Builder) int64 { return b.Knob("blocks", b.GPU.SMs, 1, b.GPU.SMs) }

// mainloop is the shape of kernels/matmul/wgmma_mainloop.cuh, whose warpgroups each have 64 rows.
type mainloop struct {
	warpgroups, n, cluster int64
	kMajorA, kMajorB       bool
}

// launch returns the geometry and the mainloop's Config, for sums of up to so many terms of x's type.
func (t mainloop) launch(b *ops.Builder, tiles, threads, terms int64, x ops.View) (driver.Geometry, ops.Config, error) {
	const epilogueStages = 2
	fixed, stage := t.warpgroups*64*chunk*2*epilogueStages+1024+128, (64*t.warpgroups+t.n)*lineBytes+16
	stages := b.Knob("stages", min((b.GPU.SharedPerBlock-fixed)/stage, 16), 1, 16)
	g := ops.Grid(min(tiles, ops.MaxActiveClusters(b.GPU, t.cluster), ops.CeilDiv(mostBlocks(b), t.cluster))*t.cluster, 1, threads)
	g.Shared, g.Cluster = fixed+stages*stage, t.cluster*ops.Bit(t.cluster > 1)
	if stages < gatherWarps || g.Shared > b.GPU.SharedPerBlock || t.cluster > b.GPU.Cluster || tiles > ops.MaxCoordinate {
		return g, nil, b.Refuse("has no kernel for %d tiles with %d stages and the tiling %+v", tiles, stages, t)
	}
	type store string
	return g, ops.Config{
		"Warpgroups": t.warpgroups, "MmaM": 1, "TileN": t.n, "Pingpong": false, "ClusterM": t.cluster, "ClusterN": 1, "ClusterK": 1,
		"KMajorA": t.kMajorA, "KMajorB": t.kMajorB, "Stages": stages, "Store": store("tma_store"), "EpilogueStages": epilogueStages,
		"BlocksPerSM": 1, "PromotionInterval": b.PromotionInterval(terms, stepColumns, ops.MaxChain(x.Type)),
	}, nil
}

// gated returns 1 if the epilogue applies a gate, and the parts of the weight that a tile takes rows from.
func (p product) gated() (gated, parts int64) {
	gated = ops.Bit(p.gate.activation != "")
	return gated, 1 + gated*ops.Bit(!p.gate.interleaved)
}

// wgmmaRefusal returns what only these kernels need.
func (p product) wgmmaRefusal() string {
	_, parts := p.gated()
	switch {
	case max(p.x.Strides[0], 4*p.k) > 1<<36/p.x.Shape[0]: // a gather's offsets count 16 bytes in 32 bits
		return "needs x to span at most 2^36 bytes, with room to pad its rows"
	case !p.isQuantized() && !ops.TMAStorable(p.out):
		return notStorable
	case p.isQuantized() && parts == 2 && p.n%(2*slabRows) != 0:
		return "needs a gate of whole slabs"
	}
	return ""
}

// chooseMainloop takes the widest tile that leaves enough of them to balance the SMs. A cluster's tile is twice as tall, and
// so pays only where experts have many rows.
func (p product) chooseMainloop(b *ops.Builder, gated int64) mainloop {
	load := p.list.load()
	t := mainloop{warpgroups: b.Knob("warpgroups", 1+ops.Bit(load > 40), 1, 2), kMajorA: true, kMajorB: !p.isMNMajor()}
	if t.n = 128 * t.warpgroups; 2*p.list.likely(64*t.warpgroups)*ops.CeilDiv(p.n, t.n) < 3*t.warpgroups*b.GPU.SMs {
		t.n = max(t.n/2, chunk<<gated)
	}
	t.n, t.cluster = b.Knob("tile_n", t.n, chunk<<gated, 256), 1
	if t.warpgroups == 2 {
		t.cluster = b.Knob("cluster_m", 1+ops.Bit(load >= 1024 && b.GPU.Cluster > 1), 1, 2)
	}
	return t
}

func (p product) planWgmma(b *ops.Builder) error {
	gated, parts := p.gated()
	t := p.chooseMainloop(b, gated)
	// TMA would load 64 rows where an expert has a few.
	gathered := p.order.Present() || b.Switch("gather", t.warpgroups == 1)
	if p.bias.Present() {
		p.bias.View = b.Aligned(p.name, p.bias.View)
	}
	tileRows := 64 * t.warpgroups * t.cluster
	early := gathered && t.warpgroups == 1 && !p.repacked && p.list.isOf(b, tileRows) && b.Switch("early", true)
	g, config, err := t.launch(b, p.listTiles(b, tileRows, t.n>>gated), 128*t.warpgroups+128, p.k, p.x)
	if err != nil {
		return err
	}
	params, whole := new(ops.Params), p.weight.View
	for part, name := range []string{"weights", "up"} {
		params.Struct(name, matmul.OperandMaps(slice(whole, 1, int64(part)%parts*p.n/parts, p.n/parts), t.n/parts, t.cluster))
	}
	x := ops.TensorMapOf(p.x, stepColumns, 64*ops.Bit(!gathered))
	x.Promote256 = p.x.Strides[0]%256 == 0
	p.weight.View = ops.WithMapStrides(whole)
	params.TensorMap("x", x).TensorMap("out", ops.TensorMapOf(p.out, chunk, 16)).Struct("job", p.params(t.n>>gated)).
		Struct("gate", p.gate.params(p.x.Type)).Int("counter", p.counter)
	config.With(p.gate.config(p.x.Type)).With(ops.Config{
		"Gated": gated == 1, "Gathered": gathered, "Biased": p.bias.Present(), "RaggedK": gathered && p.k%stepColumns != 0, "Early": early,
	})
	b.Launch(p.kernel(wgmma, "wgmma", "GroupedWgmma", tileRows, config), g, params)
	return nil
}

// planQuantizedWgmma gives few tokens as many warpgroups as there are tiles for, since decoding the weights then limits it.
func (p product) planQuantizedWgmma(b *ops.Builder) error {
	w, tokens := p.stack(), b.Knob("tokens", p.tokensFor(128), 16, 128)
	slabsEach := p.list.likely(tokens) * ops.CeilDiv(p.n, slabRows) / (2 * b.GPU.SMs) // that leave each SM two tiles
	gated, parts := p.gated()
	warpgroups, slabs, steps := int64(2), 1+ops.Bit(slabsEach >= 4), int64(2)
	if tokens <= 32 {
		warpgroups, slabs, steps = min(max(ops.PowerOfTwo(slabsEach+2)/2, parts), 4), 1, w.MaxSteps()
	}
	warpgroups, slabs = b.Knob("warpgroups", warpgroups, 1, 4), b.Knob("slabs", slabs, 1, 2)
	room := b.GPU.SharedPerBlock - 2048
	if bytes, _ := w.Stage(warpgroups*slabs, tokens, steps); 4*bytes > room {
		steps = 2
	}
	stageBytes, group := w.Stage(warpgroups*slabs, tokens, steps)
	stages, outputs := b.Knob("stages", min(room/stageBytes, 16), 1, 16), warpgroups*slabs*slabRows>>gated
	tiles := p.listTiles(b, tokens, outputs)
	if stages < gatherWarps || stages*stageBytes > room || slabs*tokens > []int64{1: 256, 2: 256, 3: 64, 4: 32}[warpgroups] ||
		warpgroups*slabs%parts != 0 || tiles > ops.MaxCoordinate {
		return b.Refuse("has no kernel for %d tiles with %d stages, and %d warpgroups of %d slabs by %d tokens", tiles, stages, warpgroups, slabs, tokens)
	}
	g := ops.Grid(min(tiles, mostBlocks(b)), 1, 128*warpgroups+128)
	g.Shared = max(stages*stageBytes+2048, b.GPU.SharedForAtMost(1))
	b.Launch(p.kernel(wgmma, "quantized_wgmma", "GroupedQuantizedWgmma", tokens, p.gate.config(p.x.Type).With(ops.Config{
		"Warpgroups": warpgroups, "Slabs": slabs, "Tokens": tokens, "Steps": steps, "Stages": stages, "KSlices": 1, "ClusterK": 1, "BlocksPerSM": 1,
		"PromotionInterval": b.PromotionInterval(p.k, steps*stepColumns, ops.MaxChain(p.x.Type)), "GroupSize": group,
		"RaggedK": p.k%(steps*stepColumns) != 0, "Paired": p.paired(), "Gated": gated == 1,
	})), g, new(ops.Params).Struct("job", p.params(outputs)).Struct("gate", p.gate.params(p.x.Type)))
	return nil
}
