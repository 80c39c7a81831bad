package kernels

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// builtOnProducts lists the families that may include matmul/.
var builtOnProducts = []string{"conv", "loss", "quantized"}

var include = regexp.MustCompile(`#\s*include\s*"([^"]+)"`)

func TestAFolderIncludesOnlyWhatIsBelowIt(t *testing.T) {
	names, _ := fs.Glob(Files, "*/*")
	for _, name := range names {
		folder := path.Dir(name)
		allowed := []string{"common", folder}
		if slices.Contains(builtOnProducts, folder) {
			allowed = append(allowed, "matmul")
		}
		if folder == "projections" { // whose weights may be packed, and whose gate has the activations' derivatives
			allowed = append(allowed, "matmul", "quantized", "elementwise")
		}
		if folder == "experts" { // whose products are theirs, and whose gate has the activations' derivatives
			allowed = append(allowed, "matmul", "quantized", "projections", "elementwise")
		}
		text, _ := Files.ReadFile(name)
		for _, match := range include.FindAllSubmatch(text, -1) {
			if header := string(match[1]); !slices.Contains(names, header) || !slices.Contains(allowed, path.Dir(header)) {
				t.Errorf("%s includes %s, but may include only the headers of %v, by their whole paths", name, header, allowed)
			}
		}
	}
}

func TestEachFolderIsNamedAfterAFamily(t *testing.T) {
	entries, err := os.ReadDir(".")
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		if name := entry.Name(); name != "common" && name != "user" && path.Ext(name) != ".go" {
			if _, err := os.Stat(path.Join("../gokern/internal/ops", name)); err != nil {
				t.Errorf("kernels/%s belongs to no family: %v", name, err)
			}
		}
	}
}

// docs/kernels.md lets users' kernels include these.
func TestTheReleasedCommonHeadersKeepTheirPaths(t *testing.T) {
	for name := range strings.FieldsSeq(`activation barrier constants copy held index kernel look_back math mma operand ordered panel
		radix reducers split_sums stage strip_store team tile_order tma types vector wgmma`) {
		if _, err := fs.Stat(Files, "common/"+name+".cuh"); err != nil {
			t.Error(err)
		}
	}
}
