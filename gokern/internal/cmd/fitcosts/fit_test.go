package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tuning"
)

const root = "../../../.."

var a100, h100 = samples.GPUs[1], samples.GPUs[2]

// kind makes up calls for which one model chooses.
type kind struct {
	gpu  *driver.Properties
	call func(length func(most int) int) string
}

func product(dtype string) func(func(int) int) string {
	return func(length func(int) int) string {
		m, n, k := length(8192), length(8192), length(8192)
		return fmt.Sprintf(`"op":"matmul","args":[[%q,[%d,%d],false],[%[1]q,[%[3]d,%d],true],"exact"]`, dtype, m, k, n)
	}
}

func attention(dtype string, decode bool) func(func(int) int) string {
	return func(length func(int) int) string {
		batch, queries, keys := length(1024)/64, length(4096), 8*length(4096)
		if decode {
			queries = 1
		}
		kv := fmt.Sprintf(`[%q,[%d,2,%d,64],false]`, dtype, batch, keys)
		return fmt.Sprintf(`"op":"attention","args":[[%q,[%d,4,%d,64],false],%s,%[4]s]`, dtype, batch, queries, kv)
	}
}

var kinds = map[string]kind{
	"matmul.wgmmaCosts":         {&h100, product("bfloat16")},
	"matmul.mmaCosts":           {&a100, product("bfloat16")},
	"matmul.registerTiledCosts": {&a100, product("float32")},
	"attention.decodeCosts":     {&h100, attention("bfloat16", true)},
	"attention.wgmmaCosts":      {&h100, attention("bfloat16", false)},
	"attention.tiledCosts":      {&h100, attention("float32", false)},
	"quantized.wgmmaCosts": {&h100, func(length func(int) int) string {
		m, n, k := length(4096)/16-3, 4*length(4096)/64*64, 4*length(4096)/128*128
		return fmt.Sprintf(`"op":"quantized_linear","args":[["bfloat16",[%d,%d],false],["uint8",[%d,%d],false],null,"v1 %d %[2]d uint4 128 packed bfloat16 bfloat16"]`,
			m, k, n/64, 32*k+k/128*160, n)
	}},
}

// each visits so many calls for which the model of that name chooses, with their text.
func each(t *testing.T, name string, count int, visit func(text string, call tuning.Call, r *ops.Ranking)) {
	rng := rand.New(rand.NewPCG(1, 2))
	length := func(most int) int { return int(8*math.Pow(float64(most)/64, rng.Float64())) * 8 }
	for tries := 0; count > 0; tries++ {
		var call tuning.Call
		text := kinds[name].call(length)
		if err := json.Unmarshal([]byte("{"+text+"}"), &call); err != nil || tries > 5000 {
			t.Fatalf("%s after %d tries: %v", text, tries, err)
		}
		r, err := call.Ranking(kinds[name].gpu)
		if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		if r != nil && tuning.Model(r) == name && len(tuning.Best(r, 2)) == 2 {
			visit(text, call, r)
			count--
		}
	}
}

// synthetic returns the timings of a GPU that follows a model exactly, but for noise, and that model's coefficients. Each
// differs from the present one by up to the spread, as a logarithm.
func synthetic(t *testing.T, name string, count int, spread, noise float64) (_ *timings, truth any) {
	rng := rand.New(rand.NewPCG(3, 4))
	gpu, _ := json.Marshal(kinds[name].gpu)
	file := bytes.NewBufferString(fmt.Sprintf(`{"gpu":%s}`+"\n", gpu))
	each(t, name, count, func(text string, _ tuning.Call, r *ops.Ranking) {
		if truth == nil {
			changes := make([]float64, len(fields(r.Coefficients)))
			for i := range changes {
				changes[i] = spread * (2*rng.Float64() - 1)
			}
			truth = changed(r.Coefficients, changes)
		}
		all := slices.Collect(r.Candidates)
		slices.SortStableFunc(all, func(a, b ops.Candidate) int {
			return int(math.Copysign(1, a.Time(r.Coefficients)-b.Time(r.Coefficients)))
		})
		all = all[:min(len(all), 60)]
		rng.Shuffle(len(all)-1, func(i, j int) { all[i+1], all[j+1] = all[j+1], all[i+1] })
		names, scale, offset := slices.Sorted(maps.Keys(all[0].Knobs())), 1.0, 3000.0
		if r.Estimate != ops.Nanoseconds {
			scale, offset = 1e6/all[0].Time(truth), 0
		}
		var rows [][]int64
		for _, c := range all[:min(len(all), 8)] {
			var row []int64
			for _, knob := range names {
				row = append(row, c.Knobs()[knob])
			}
			rows = append(rows, append(row, int64(math.Round((scale*c.Time(truth)+offset)*(1+noise*rng.NormFloat64())))))
		}
		rest, _ := json.Marshal(map[string]any{"knobs": names, "times": rows})
		fmt.Fprintf(file, "{%s,%s\n", text, rest[1:])
	})
	read := new(timings)
	if err := read.read(file); err != nil || read.stale != 0 || len(read.models) != 1 || len(read.models[0].samples) != count {
		t.Fatalf("read %+v, %v", read, err)
	}
	return read, truth
}

func TestTheFitFindsKnownCoefficients(t *testing.T) {
	// Those that these calls decide by themselves.
	decided := map[string][]string{
		"matmul.wgmmaCosts":         {"NoPDL", "Reduction", "MulticastLaunch", "LastEpilogue"},
		"matmul.mmaCosts":           {"Speed64x64"},
		"matmul.registerTiledCosts": {"Speed64x64", "Speed128x128"},
		"attention.decodeCosts":     {"ClusterMerge", "KernelMerge"},
		"attention.wgmmaCosts":      {"OneWarpgroup", "ThreeWarpgroups", "FourWarpgroups"},
		"attention.tiledCosts":      {"OneRow", "TwoRows"},
		"quantized.wgmmaCosts":      {"PerToken", "ClusterReduction", "ReductionPerPart"},
	}
	for name := range kinds {
		t.Run(name, func(t *testing.T) {
			read, truth := synthetic(t, name, 40, 0.4, 0)
			m := read.models[0]
			fitted := m.fit(m.present, m.samples)
			if before, after := m.score(m.present, m.samples), m.score(fitted, m.samples); after.timeError > min(before.timeError/10, 0.002) || after.meanRegret > 0.001 {
				t.Errorf("from %v\nto %v", before, after)
			}
			for _, field := range decided[name] {
				value := func(c any) float64 { return reflect.ValueOf(c).Elem().FieldByName(field).Float() }
				if math.Abs(value(fitted)/value(truth)-1) > 0.03 {
					t.Errorf("%s went from %g to %g, want %g", field, value(m.present), value(fitted), value(truth))
				}
			}
		})
	}
}

func TestARefitIsTakenOnlyIfItChoosesBetter(t *testing.T) {
	const name = "matmul.registerTiledCosts"
	read, _ := synthetic(t, name, 40, 0, 0)
	var report strings.Builder
	if tables := read.refit(&report); len(tables) != 0 || !strings.Contains(report.String(), "present: mean regret 0.00%") {
		t.Errorf("the true coefficients give %d tables and\n%s", len(tables), &report)
	}

	read, _ = synthetic(t, "matmul.mmaCosts", 60, 3, 0.002)
	m := read.models[0]
	present := clone(m.present)
	tables := read.refit(&report)
	if len(tables) != 1 || !reflect.DeepEqual(m.present, present) || reflect.ValueOf(m.table).Len() != 1 {
		t.Fatalf("other coefficients give %d tables, leave %v, and report\n%s", len(tables), m.table, &report)
	}
	file, source, err := generate(tables[0])
	if at80, at90 := bytes.Index(source, []byte("\t80: {")), bytes.Index(source, []byte("\t90: {")); err != nil || at80 < 0 || at90 < at80 ||
		file != "gokern/internal/ops/matmul/mma_costs_gen.go" {
		t.Errorf("%s, %v:\n%s", file, err, source)
	}
}

func TestMinimisingRegretGainsWhereTheModelIsWrong(t *testing.T) {
	read, _ := synthetic(t, "matmul.mmaCosts", 60, 0, 0)
	m := read.models[0]
	for _, s := range m.samples { // where the small tile wins, it wins by more than the model can say
		if s.timed[1].Knobs()["tile"] == 64 && s.times[1] < s.times[0] {
			s.times[0] *= 1.5
		}
	}
	if fitted := m.fit(m.present, m.samples); m.meanRegret(fitted, m.samples) > 0.001 {
		t.Errorf("%+v has %v", fitted, m.score(fitted, m.samples))
	}
}

func TestTheGeneratedFilesAreAsTheFitWritesThem(t *testing.T) {
	tables := []any{ops.ClusterOccupancyByArch}
	for name := range kinds {
		each(t, name, 1, func(_ string, _ tuning.Call, r *ops.Ranking) { tables = append(tables, r.Table) })
	}
	for _, table := range tables {
		file, source, err := generate(table)
		if found, _ := os.ReadFile(filepath.Join(root, file)); err != nil || !bytes.Equal(found, source) {
			t.Errorf("%s should be, with %v:\n%s", file, err, source)
		}
	}
	if files, _ := filepath.Glob(filepath.Join(root, "gokern/internal/ops/*/*_costs_gen.go")); len(files) != len(kinds) {
		t.Errorf("%d models are tested, of %v", len(kinds), files)
	}
}

// Otherwise a sweep would time one tiling under the name of another.
func TestACandidatesKnobsGiveThatCandidate(t *testing.T) {
	for name, kind := range kinds {
		each(t, name, 12, func(text string, call tuning.Call, r *ops.Ranking) {
			plan := func(knobs map[string]int64) string {
				var settings []string
				for knob, value := range knobs {
					settings = append(settings, fmt.Sprintf("%s=%d", knob, value))
				}
				launches, err := call.Launches(kind.gpu, strings.TrimSuffix("default("+strings.Join(settings, ",")+")", "()"))
				if err != nil {
					t.Fatalf("%s with %v: %v", text, knobs, err)
				}
				described := ""
				for _, l := range launches {
					described += fmt.Sprint(l.Source, l.Geometry)
				}
				return described
			}
			seen := map[string]bool{}
			for i, c := range tuning.Best(r, 20) {
				got := plan(c.Knobs)
				if seen[got] || (i == 0 && got != plan(nil)) {
					t.Errorf("%s: candidate %d, %v, repeats another or is not the default's", text, i, c.Knobs)
				}
				seen[got] = true
			}
		})
	}
}

func TestTheCommittedTimingsCanBeRead(t *testing.T) {
	files, _ := filepath.Glob(filepath.Join(root, "tools/timings/*.jsonl"))
	if len(files) == 0 {
		t.Skip("there are none")
	}
	for _, file := range files {
		if _, err := readTimings([]string{file}); err != nil {
			t.Error(err)
		}
	}
}

func TestBadTimingsAreRefused(t *testing.T) {
	gpu, _ := json.Marshal(h100)
	header, call := fmt.Sprintf(`{"gpu":%s}`+"\r\n", gpu), `{"op":"matmul","args":[["float32",[999,99],false],["float32",[99,999],false],"exact"],`
	for text, complaint := range map[string]string{
		header:                          "no timings",
		call + `"knobs":[],"times":[]}`: "line 1: the first line",
		header + call + `"knobs":["a"],"times":[[1`:   "line 2: unexpected EOF",
		header + call + `"knobs":[],"times":[[1,2]]}`: "line 2: each of the times",
		header + `{"op":"nothing"}`:                   `no operation "nothing"`,
		header + `{"op":"add","args":[["text",[]]]}`:  "is no array",
	} {
		path := filepath.Join(t.TempDir(), "some timings.jsonl")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := readTimings([]string{path}); err == nil || !strings.Contains(err.Error(), complaint) {
			t.Errorf("%s gave %v, want %q", text, err, complaint)
		}
	}
}
