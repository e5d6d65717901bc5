-- Posts the lines of standard input in turn. Prints the median time in µs, and the failures.
local requests, sent = {}, 0

function init()
  for body in io.lines() do
    table.insert(requests, wrk.format("POST", nil, nil, body))
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local failures = 0
  for _, count in pairs(summary.errors) do
    failures = failures + count
  end
  print(latency:percentile(50), failures)
end
